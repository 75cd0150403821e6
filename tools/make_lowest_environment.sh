#!/usr/bin/env bash
# Builds .venv-lowest: Python 3.10, and the lowest version of each declared dependency that the others allow.
set -euo pipefail
conda=$(command -v micromamba || command -v mamba || command -v conda)
torch=$(sed -n 's/^train = \["torch>=\([0-9.]*\)".*/\1/p' pyproject.toml)
# conda-forge has a CPU build of every torch. It brings numpy, which is then replaced like the rest.
[ -d .venv-lowest ] ||
  "$conda" create -q -y -p "$PWD/.venv-lowest" --override-channels -c conda-forge python=3.10 "pytorch-cpu=$torch" pip uv >/dev/null
bin=.venv-lowest/bin
$bin/uv pip compile -q --python $bin/python --resolution lowest-direct --extra train pyproject.toml |
  grep -v '^torch==' >.venv-lowest/constraints.txt
$bin/uv pip install -q --python $bin/python -c .venv-lowest/constraints.txt -e '.[train,dev]'
