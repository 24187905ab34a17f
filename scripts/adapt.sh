#!/usr/bin/env bash
# Train a generalist, an expert for each domain in DATA_DIR and a gate, then score them. Flags: python adapt.py --help
set -euo pipefail
source "$(dirname "$0")/env.sh"
if [ $# -lt 2 ] || [[ $1 == -* || $2 == -* ]]; then
  echo "usage: bash scripts/adapt.sh DATA_DIR RUN_DIR [flags of adapt.py]" >&2
  exit 2
fi
exec "$python" "$repo/adapt.py" --data_dir "$1" --run_dir "$2" "${@:3}"
