# Sourced by the other scripts: sets $root, and makes the virtual environment $root/.venv on demand.

root=$(cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.." && pwd)
venv=$root/.venv
# ONNX Runtime would otherwise report each session to Microsoft.
export ORT_DISABLE_TELEMETRY=1

find_python() {
  local candidate suitable='import sys, ensurepip, venv; sys.exit(sys.version_info < (3, 11))'
  for candidate in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11 python}; do
    if "$candidate" -c "$suitable" 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  echo "error: Python 3.11 or later is needed, with its venv module (python3-venv on Debian and Ubuntu)." >&2
  echo "Put it on PATH, or name it in PYTHON." >&2
  return 1
}

# use_environment [EXTRAS]: installs the checkout, with any extras, and puts its commands on PATH.
use_environment() {
  local extra=${1:-} python
  local stamp=$venv/installed${extra:+-$extra}
  # An editable install points at the checkout, so moving it counts as a change.
  local wanted=$root$'\n'$(<"$root/pyproject.toml")

  if [[ ! -x $venv/bin/python || ! -e $venv/bin/pip ]]; then
    python=$(find_python)
    echo "Making $venv with $("$python" --version)" >&2
    "$python" -m venv --clear "$venv"
  fi
  if [[ ! -f $stamp || $(<"$stamp") != "$wanted" ]]; then
    echo "Installing Stridewise and its dependencies, which can take a few minutes" >&2
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check \
      --editable "$root${extra:+[$extra]}" >&2
    printf '%s\n' "$wanted" | tee "$venv/installed" >"$stamp"
  fi
  export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH
}
