#!/usr/bin/env bash
# Puts vLLM and vllm-ascend under .servers, for the tests of their weight processing. Neither can serve from there:
# they get the CPU build of torch from .venv, and a stand-in for torch_npu.
set -euo pipefail
target=.servers/vllm-ascend
[ -e $target/complete ] && exit
pip() { .venv/bin/python -m pip --disable-pip-version-check install -q --no-compile --target "$@" 2> >(grep -v "^WARNING" >&2); }

rm -rf $target
pip $target/vendor --no-deps vllm==0.35.0 vllm-ascend==0.35.0rc1
find $target/vendor -name '*.so' -delete
# Only what importing those modules needs, beyond what .venv has.
pip $target/dependencies --no-deps apache-tvm-ffi==0.1.16 cachetools cbor2 cloudpickle einops llguidance==1.7.6 msgspec \
  prometheus_client py-cpuinfo pybase64 pyzmq uvloop xgrammar==0.2.8
touch $target/complete
