"""The real MindSpeed on a CPU, from .servers/mindspeed. Only torch_npu and the compilers for its cards are mocked."""

import importlib
import sys

import torch
from torch.nn.functional import rms_norm, silu

from tests.support import mocked_npu
from tools.runs import ROOT
from yeto.modeling.devices import HOST
from yeto.trainer.backends.megatron import cpu_shims, runtime

CHECKOUT = ROOT / ".servers/mindspeed"


def _operators(calls):
    def npu_rms_norm(x, gamma, epsilon):
        calls.add("norm")
        return rms_norm(x, gamma.shape, gamma, epsilon), None

    @torch.no_grad()
    def npu_grouped_matmul(x, weight, *, bias, group_list, split_item, group_type, group_list_type):
        """Like the real one, it has no gradient."""
        calls.add("grouped")
        assert bias is None and group_list_type == 1
        [left] = x
        counts = group_list.tolist()
        if group_type == 0:
            return [torch.cat([rows @ matrix for rows, matrix in zip(left.split(counts), weight, strict=True)])]
        [right] = weight
        return [torch.stack([a @ b for a, b in zip(left.split(counts, dim=1), right.split(counts), strict=True)])]

    def npu_swiglu(x, dim):
        calls.add("swiglu")
        gate, up = x.chunk(2, dim)
        return silu(gate) * up

    return npu_rms_norm, npu_grouped_matmul, npu_swiglu


def install(calls):
    """`calls` gets the name of each of torch_npu's operators that is used."""
    assert (CHECKOUT / "complete").exists(), "run `make mindspeed`"
    sys.path.insert(0, str(CHECKOUT))
    mocked_npu.install(*_operators(calls), also=["triton", "scipy"])
    importlib.import_module("triton").runtime.driver.active.get_current_target().backend = "npu"
    adapt = runtime.adapt_to_ascend

    def adapt_and_leave_the_card_out(*arguments):
        """In the place of `transfer_to_npu`, which sends whatever is meant for CUDA to the card."""
        result = adapt(*arguments)
        cpu_shims.apply_shims(HOST)
        overlay = sys.modules["megatron.core.parallel_state"].torch
        overlay.tensor = lambda values, device=None, **options: torch.tensor(values, **options)
        for name, module in list(sys.modules.items()):
            if name.startswith("mindspeed.") and "torch" in vars(module):
                module.torch = overlay
        return result

    runtime.adapt_to_ascend = adapt_and_leave_the_card_out
