"""The compiled grid, kept on disk and loaded without numba.

That takes under 0.1 s. numba's own cache takes about 0.7 s, which would make a small conversion slower than a copy.
"""

import contextlib
import functools
import hashlib
import os
import re
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding as llvm

_ENTRY = "yeto_quantize_matrices"
_SOURCES = [Path(__file__).parent / name for name in ("loops.py", "../grid.py", "machine_code.py")]
_DIGEST_BYTES = 32


def _host() -> tuple[str, str]:
    """The processor's name and its features."""
    try:
        return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on some systems
        return llvm.get_host_cpu_name(), ""


def _machine() -> Any:
    name, features = _host()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(name, features, opt=3, jit=True)


def _compile() -> bytes:
    from yeto.quant.native.loops import compile_to_llvm

    text, entry = compile_to_llvm()
    # numba's wrapper would report an exception through these. The loops raise none, and numba will not be loaded.
    text = re.sub(r"^declare (.*@(numba_|NRT_|Py)\w+\(.*\)).*", r"define private \1 { unreachable }", text, flags=re.M)
    module = llvm.parse_assembly(text)
    module.get_function(entry).name = _ENTRY
    code: bytes = _machine().emit_object(module)
    return code


def _cached_code() -> bytes:
    """Machines with other processors may share the cache."""
    key = hashlib.sha256(repr((llvmlite.__version__, llvm.get_process_triple(), _host())).encode())
    for source in _SOURCES:
        key.update(source.read_bytes())
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "yeto", "kernels", key.hexdigest())
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        if hashlib.sha256(content[_DIGEST_BYTES:]).digest() == content[:_DIGEST_BYTES]:
            return content[_DIGEST_BYTES:]
    code = _compile()
    with contextlib.suppress(OSError):  # it only saves time
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(hashlib.sha256(code).digest() + code)
    return code


@functools.cache
def _engine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(_cached_code()))
    engine.finalize_object()
    return engine


def entry_address() -> int:
    address: int = _engine().get_function_address(_ENTRY)
    return address
