#!/usr/bin/env bash
# Puts MindSpeed's branch core_r0.16.0 under .servers, for the long tests of the Megatron back end on Ascend.
# No package registry has it. MINDSPEED_REPOSITORY may name a mirror, or a clone on this machine.
set -euo pipefail
folder=.servers/mindspeed
commit=e4772499f7eb9fa9a68919dd1eaddef00e915b2d
[ -e $folder/complete ] && exit

clone=$(mktemp -d)
trap 'rm -rf "$clone"' EXIT
git init -q "$clone"
git -C "$clone" fetch -q --depth 1 "${MINDSPEED_REPOSITORY:-https://github.com/Ascend/MindSpeed}" $commit
mkdir -p $folder
git -C "$clone" archive $commit mindspeed | tar -x -C $folder
.venv/bin/python -m pip --disable-pip-version-check install -q --no-deps --upgrade --target $folder einops
touch $folder/complete
