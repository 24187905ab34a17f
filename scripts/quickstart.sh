#!/usr/bin/env bash
# From a fresh clone: install into .venv, adapt to the three domains of sample_data/, and print answers and scores.
set -euo pipefail
source "$(dirname "$0")/env.sh"
cd "$repo"
install requirements.txt
exec "$python" adapt.py --sample --run_dir runs/quickstart "$@"
