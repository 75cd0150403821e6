#!/usr/bin/env bash
# Unpacks Debian's Python for aarch64, and the qemu that runs it, under .servers/aarch64. Nothing is installed.
set -euo pipefail
[ ! -e .servers/aarch64/done ] || exit 0
command -v apt-get >/dev/null || { echo "warning: there is no apt-get, so the aarch64 test is left out." >&2; exit 0; }
mkdir -p .servers/aarch64/{lists/partial,cache/archives/partial,root}
cd .servers/aarch64
touch nothing-installed
apt=(apt-get -qq -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD/cache" -o APT::Sandbox::User="$(id -un)")
apt+=(-o "Dir::State::Status=$PWD/nothing-installed" -o APT::Architectures::=arm64)

"${apt[@]}" update
wanted=$("${apt[@]}" -s --no-install-recommends install python3:arm64 libstdc++6:arm64 |
  awk '/^Inst .*:arm64 / { print $2 }')
"${apt[@]}" download $wanted qemu-user-static
for deb in *.deb; do dpkg -x "$deb" root && rm "$deb"; done
touch done
