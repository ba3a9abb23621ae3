# Sourced by `demo` and `test`. `prepare EXTRAS` makes .venv if needed, installs the project there, and enters it.
root=$(cd "$(dirname "$0")/.." && pwd)

prepare() {
  if [ ! -x "$root/.venv/bin/pip" ]; then
    for python in python3 python3.13 python3.12 python3.11 python ""; do
      "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
    done
    [ -n "$python" ] || { echo "shortrt needs Python 3.11 or later on the PATH." >&2; exit 2; }
    "$python" -m venv "$root/.venv"
  fi
  # A copy of pyproject.toml marks each finished install, so the next run skips it until the file changes.
  if ! cmp -s "$root/pyproject.toml" "$root/.venv/installed$1"; then
    echo "Installing shortrt$1 into .venv" >&2
    "$root/.venv/bin/python" -m pip install --quiet --disable-pip-version-check --editable "$root$1"
    cp "$root/pyproject.toml" "$root/.venv/installed$1"
  fi
  # As an ordinary install does. Where Python is told to write no bytecode, every process would compile it again.
  "$root/.venv/bin/python" -m compileall -q "$root/shortrt" "$root/programs"
  PATH=$root/.venv/bin:$PATH
  cd "$root"
}
