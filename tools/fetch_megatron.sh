#!/usr/bin/env bash
# Unpacks the newest megatron-core that is tested into .servers. It asks for Python 3.12, so it is not installed.
set -euo pipefail
folder=.servers/megatron-newest
[ -d $folder/megatron ] ||
  .venv/bin/python -m pip install -q --disable-pip-version-check --no-deps --only-binary=:all: \
    --python-version 3.12 --ignore-requires-python --target $folder megatron-core==0.21.0
