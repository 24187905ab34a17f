#!/usr/bin/env bash
# Test the lower bounds in pyproject.toml: install exactly those versions into a scratch environment, and run some quick
# tests there. Arguments go to pytest in the place of those tests.
#
# PyTorch is too large to install again, so it and pytest are borrowed from $PYTHON (default: .venv).
# LOWEST_VENV names a folder in which to keep the environment for the next call.
set -euo pipefail
source "$(dirname "$0")/env.sh"
cd "$repo"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
venv=${LOWEST_VENV:-$scratch/venv}

site_packages() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
"$python" -m venv "$venv"
site_packages "$python" >"$(site_packages "$venv/bin/python")/borrowed.pth"

"$python" - >"$scratch/lowest.txt" <<'PYTHON'
import pathlib, tomllib
for dependency in tomllib.loads(pathlib.Path("pyproject.toml").read_text())["project"]["dependencies"]:
    if not dependency.startswith("torch>="):
        print(dependency.replace(">=", "=="))
PYTHON
"$venv/bin/python" -m pip install --quiet -r "$scratch/lowest.txt"
"$venv/bin/python" -c 'import torch; print("Testing the lowest versions with torch", torch.__version__)'

if [ $# = 0 ]; then
  # All of the quick files, and a few tests of the slow ones.
  set -- tests/test_{reading,splits,documents,sheets,extract,report,storage,hub,int8,augment,main_job,resume}.py \
    -k "not (test_augment or test_main_job or test_resume) or swap or synonym or learns_routes or tensorboard"
fi
"$venv/bin/python" -m pytest "$@"
