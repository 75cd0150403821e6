#!/usr/bin/env bash
# Unpacks Triton into .servers. It is not installed, since other libraries would then look for a card.
set -euo pipefail
folder=.servers/triton
[ -d $folder/triton ] ||
  .venv/bin/python -m pip install -q --disable-pip-version-check --no-deps --target $folder triton==3.9.0
