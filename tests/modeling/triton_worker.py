"""With Triton on the path. `numbers` needs TRITON_INTERPRET=1, and `hopper` compiles for a card that is not there."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from yeto.families.attention import AttentionSizes
from yeto.modeling.devices import HOST, Device
from yeto.modeling.kernels import sparse_triton
from yeto.modeling.kernels.selection import choose_kernels
from yeto.modeling.kernels.sparse import SelectedKeys, triton_sparse_attention

SIZES = [(64, 512, 0), (70, 512, 64), (3, 8, 4), (20, 24, 0)]
"""Heads, the value's size and the rotary part's: GLM-5.3's, DeepSeek's with a part of a tile of heads, and odd ones."""


def dense_attention(queries, latents, selected, scale, value_size):
    """Each query against all latents, with a key that was selected twice counted twice."""
    counts = torch.zeros(len(queries), len(latents), dtype=latents.dtype)
    counts.scatter_add_(1, selected.tokens.long(), selected.visible.to(latents.dtype))
    weights = (queries @ latents.T * scale).exp() * counts[:, None]
    return weights / weights.sum(-1, keepdim=True).clamp(min=1e-300) @ latents[:, :value_size]


def largest_error(heads, value_size, rotary_size):
    torch.manual_seed(0)
    size = value_size + rotary_size
    visible = torch.rand(4, 131) < 0.8
    visible[0, :-1] = False  # whole tiles are hidden
    visible[1] = False
    selected = SelectedKeys(torch.randint(90, (4, 131), dtype=torch.int32), visible)
    drawn = [torch.randn(heads, 4, size).transpose(0, 1), torch.randn(90, size)]
    pull = torch.randn(4, heads, value_size)
    results = []
    for attend, dtype in ((triton_sparse_attention, torch.float32), (dense_attention, torch.float64)):
        inputs = [values.to(dtype).requires_grad_() for values in drawn]
        output = attend(*inputs, selected, size**-0.5, value_size)
        results.append([output, *torch.autograd.grad(output, inputs, pull.to(dtype))])
    return (
        torch.stack([(ours - exact).norm() / exact.norm() for ours, exact in zip(*results, strict=True)]).max().item()
    )


def numbers():
    sizes = AttentionSizes(heads=4, latent_size=12, rotary_size=4)
    verdict = choose_kernels(Device(HOST, torch.float32), "cpu", sizes, False, True).report["sparse_attention"]
    return {"errors": [largest_error(*sizes) for sizes in SIZES], "verdict": verdict}


def on_hopper(kernel, tiles, heads, value_size, rotary_size):
    constants = sparse_triton.constants(heads, value_size + rotary_size, value_size, tiles)
    options = {name: constants.pop(name) for name in ("num_warps", "num_stages")}
    kinds = {"tokens": "*i32", "visible": "*i8", "log_totals": "*fp32", "by_latents": "*fp32", "scale": "fp32"}
    kinds |= dict.fromkeys(("token_stride", "head_stride", "selected"), "i32") | dict.fromkeys(constants, "constexpr")
    signature = {name: kinds.get(name, "*bf16") for name in kernel.arg_names}
    aligned = [name for name, kind in signature.items() if kind[0] == "*" or name.endswith("stride")]
    hints = {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in aligned}
    source = triton.compiler.ASTSource(kernel, signature, constants, hints)
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {"shared": compiled.metadata.shared, "spilled": int(re.search(r"STACK:(\d+)", usage)[1])}


def hopper():
    kernels = [
        (sparse_triton.forward_kernel, sparse_triton.FORWARD_TILES),
        (sparse_triton.backward_kernel, sparse_triton.BACKWARD_TILES),
    ]
    return [on_hopper(kernel, tiles, *sizes) for kernel, tiles in kernels for sizes in SIZES[:2]]


if __name__ == "__main__":
    print(json.dumps({"numbers": numbers, "hopper": hopper}[sys.argv[1]]()))
