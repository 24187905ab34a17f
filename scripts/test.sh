#!/usr/bin/env bash
# From a fresh clone: install into .venv, then lint, type-check and test. Flags go to pytest.
set -euo pipefail
source "$(dirname "$0")/env.sh"
cd "$repo"
install requirements-dev.txt
"$python" -m ruff check .
"$python" -m ruff format --check .
"$repo/.venv/bin/lint-imports" --no-cache
"$python" -m mypy
"$python" -m pytest "$@"
