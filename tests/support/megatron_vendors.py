"""A stand-in for Transformer Engine 2.20 under the real megatron-core's own wrappers, or else the real MindSpeed.

It has the arguments and the parameters' names of the vendor's source. Each needs a process without Megatron.
"""

import functools
import importlib.machinery
import sys
import types

import torch
from torch.nn.functional import linear, rms_norm

from tests.support import mindspeed
from yeto.modeling.devices import HOST
from yeto.trainer.backends.megatron import model, runtime
from yeto.trainer.backends.megatron.cpu_shims import apply_shims

CALLS = set()
_OPTIONS = {"sequence_parallel", "fuse_wgrad_accumulation", "tp_group", "tp_size", "get_rng_state_tracker"}
_OPTIONS |= {"rng_tracker_name", "init_method", "return_bias", "parallel_mode", "ub_name", "name"}


def _empty(*shape, dtype):
    return torch.nn.Parameter(torch.full(shape, torch.nan, dtype=dtype))


class Linear(torch.nn.Module):
    def __init__(self, in_features, out_features, *, bias, params_dtype, device, **options):
        super().__init__()
        assert options.keys() <= _OPTIONS and not options["fuse_wgrad_accumulation"]  # that would need a `main_grad`
        self.weight = _empty(out_features, in_features, dtype=params_dtype)
        self.bias = _empty(out_features, dtype=params_dtype) if bias else torch.Tensor()

    def forward(self, inp, is_first_microbatch=None):
        CALLS.add("linear")
        return linear(inp, self.weight, self.bias if self.bias.numel() else None)


class GroupedLinear(torch.nn.Module):
    def __init__(self, num_gemms, in_features, out_features, *, bias, params_dtype, device, **options):
        super().__init__()
        assert options.keys() <= _OPTIONS and not bias
        for number in range(num_gemms):
            self.register_parameter(f"weight{number}", _empty(out_features, in_features, dtype=params_dtype))
            setattr(self, f"bias{number}", torch.Tensor())

    def forward(self, inp, m_splits, is_first_microbatch=None):
        CALLS.add("grouped")
        parts = inp.split(list(map(int, m_splits)))
        return torch.cat([linear(rows, getattr(self, f"weight{number}")) for number, rows in enumerate(parts)])


class RMSNorm(torch.nn.Module):
    def __init__(
        self,
        normalized_shape=None,
        *,
        eps,
        sequence_parallel,
        zero_centered_gamma,
        params_dtype,
        device,
        hidden_size=None,
    ):
        super().__init__()
        assert not zero_centered_gamma
        self.weight = _empty(normalized_shape or hidden_size, dtype=params_dtype)
        self.eps = eps

    def forward(self, inp):
        CALLS.add("norm")
        return rms_norm(inp, self.weight.shape, self.weight, self.eps)


class _Unused(type):
    """Megatron derives classes from much of Transformer Engine that yeto never calls."""

    def __getattr__(cls, name):
        return _unused_member(cls, name)


def _unused_member(owner, name):
    if name.startswith("_"):
        raise AttributeError(name)
    setattr(owner, name, _Unused(name, (), {}))
    return getattr(owner, name)


class _TransformerEngine:
    """A finder and a loader of all its modules."""

    def find_spec(self, name, path, target=None):
        is_own = name.startswith("transformer_engine")
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_own else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = functools.partial(_unused_member, module)
        module.__version__ = "2.20.0"
        module.Linear, module.GroupedLinear, module.RMSNorm = Linear, GroupedLinear, RMSNorm
        no_fp8 = types.SimpleNamespace(autocast_depth=0)
        module.FP8GlobalStateManager = types.SimpleNamespace(
            is_fp8_enabled=lambda: False, quantization_state=no_fp8, reset=lambda: None
        )
        module._SplitAlongDim = types.SimpleNamespace(apply=lambda values, dim, sizes: values.split(sizes, dim))


def install(vendor):
    """From here on, the back end takes the host for that vendor's card. Returns the calls that a MoE must make."""
    if vendor == "MindSpeed":
        mindspeed.install(CALLS)
    else:
        sys.meta_path.insert(0, _TransformerEngine())
        importlib.import_module("transformer_engine.pytorch")
        apply_shims(HOST)  # in the place of a card
    device_type = "npu" if vendor == "MindSpeed" else "cuda"
    model.import_megatron = lambda _, *settings: runtime.import_megatron(device_type, *settings)
    return {"norm", "grouped", "swiglu" if vendor == "MindSpeed" else "linear"}
