#!/usr/bin/env bash
# Builds .venv with the given extras, around a CPU build of torch where one is to be had.
# pip installs them, since it knows the user's mirrors. INSTALLER=uv is quicker, and compiles no bytecode.
set -euo pipefail
python=${PYTHON:-python3}
installer=${INSTALLER:-pip}
torch_version=2.13.0
fail() { echo "error: $1" >&2; exit 1; }

command -v "$python" >/dev/null || fail "There is no $python. Install Python 3.10 or later, or name one: make PYTHON=python3.11"
"$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
  fail "$python is older than 3.10. Name a newer one: make PYTHON=python3.11"
[ -x .venv/bin/pip ] || "$python" -m venv .venv ||
  fail "$python cannot make a virtual environment. On Debian and Ubuntu: apt-get install python3-venv"

if [ "$installer" = uv ]; then
  export PIP_COMPILE=0
fi

pip() {
  # pip warns of each package that a local index lacks, which is no fault.
  .venv/bin/python -m pip --disable-pip-version-check "$@" 2> >(grep -v "^WARNING: Location .* is ignored" >&2)
}

if ! .venv/bin/python -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("torch"))'; then
  echo "Installing torch $torch_version for the CPU."
  # pip's own sources first, then PyTorch's. The default build for Linux brings gigabytes of CUDA libraries.
  pip install -q --no-deps "torch==$torch_version+cpu" 2>/dev/null ||
    pip install -q --no-deps --retries 1 --index-url https://download.pytorch.org/whl/cpu "torch==$torch_version" ||
    echo "warning: no CPU build of torch is to be had, so the default build is used." >&2
fi
echo "Installing yeto[$1]."
if [ "$installer" = uv ]; then
  pip install -q uv && .venv/bin/uv pip install -q --python .venv/bin/python -e ".[$1]"
else
  pip install -q -e ".[$1]"
fi || fail "$installer could not install yeto's dependencies. Check that it reaches a package index."
