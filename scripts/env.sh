# Sourced by the other scripts. Sets $repo, and $python: $PYTHON, else the checkout's .venv, else python3.
repo=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=${PYTHON:-$repo/.venv/bin/python}
command -v "$python" >/dev/null || python=${PYTHON:-python3}

# Make .venv if there is none, and install a requirements file into it.
install() {
  [ -x "$repo/.venv/bin/python" ] || "$python" -m venv "$repo/.venv"
  python=$repo/.venv/bin/python
  echo "Installing $1 into .venv"
  "$python" -m pip install --quiet -r "$repo/$1"
}
