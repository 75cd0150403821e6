"""Linears on a processor's quickest kernels: integer ones, and BF16 ones whose weights are laid out in advance."""

import functools

import torch

from yeto.hardware.processor import has_avx2, multiplies_int8
from yeto.modeling.arrays import to_torch
from yeto.modeling.quantized.grid import activation_codes
from yeto.quant.files.weights import Weight

_UNSIGNED_ZERO = 128
_USUAL_ROWS = 64


class IntegerLinear(torch.nn.Module):
    """int8 by int8, summed exactly, and scaled afterwards."""

    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(linear.weight.shape, dtype=torch.int8), requires_grad=False)
        self.scales = torch.empty(linear.out_features)
        self.bias = linear.bias

    def load(self, weight: Weight) -> None:
        assert weight.scales is not None
        weight.stored.read(0, weight.elements, self.weight.data.view(-1).view(torch.uint8).numpy())
        self.scales.copy_(to_torch(weight.scales.read(0, weight.rows)))

    def sums(self, codes: torch.Tensor) -> torch.Tensor:
        return torch._int_mm(codes.to(torch.int8), self.weight.T).float()

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        codes, scales = activation_codes(inputs.reshape(-1, inputs.shape[-1]))
        sums = self.sums(codes).mul_(scales).mul_(self.scales)
        return (sums if self.bias is None else sums.add_(self.bias)).to(inputs.dtype).view(*inputs.shape[:-1], -1)


class Int4Linear(IntegerLinear):
    """Without VNNI, oneDNN adds pairs of products in 16 bits. int8 weights would overflow that, but not int4."""

    def load(self, weight: Weight) -> None:
        super().load(weight)
        self.pack()

    def pack(self) -> None:
        self._packed = torch.ops.onednn.qlinear_prepack(self.weight.data, None)
        self._unscaled = torch.ones(len(self.weight)), torch.zeros(len(self.weight), dtype=torch.long)

    def sums(self, codes: torch.Tensor) -> torch.Tensor:
        unsigned = (codes + _UNSIGNED_ZERO).to(torch.uint8)  # with signed inputs it takes twice as long
        sums: torch.Tensor = torch.ops.onednn.qlinear_pointwise(
            unsigned, 1.0, _UNSIGNED_ZERO, self._packed, *self._unscaled, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return sums


@functools.cache
def _multiplies_int4() -> bool:
    """torch does not promise these operators, so they are tried on the extremes first."""
    if not has_avx2():
        return False
    trial = Int4Linear(torch.nn.Linear(64, 2, bias=False, device="meta"))
    trial.weight.data[:] = torch.tensor([[-8], [7]])
    codes = torch.tensor([[-128.0], [127.0]]).repeat(1, 64)
    try:
        trial.pack()
        return torch.equal(trial.sums(codes), codes @ trial.weight.float().T)
    except (AttributeError, RuntimeError):
        return False


def integer_linear(linear: torch.nn.Linear, bits: int) -> IntegerLinear | None:
    """None where floats are quicker."""
    if multiplies_int8():
        return IntegerLinear(linear)
    return Int4Linear(linear) if bits == 4 and _multiplies_int4() else None


def lay_out_weights(model: torch.nn.Module) -> None:
    """oneDNN would otherwise copy each BF16 matrix into its own layout for every token. Call it after each load."""
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return
    for module in model.modules():
        if type(module) is torch.nn.Linear and module.weight.dtype == torch.bfloat16:
            laid_out = torch.ops.mkldnn._reorder_linear_weight(module.weight, _USUAL_ROWS)
            module.forward = functools.partial(_laid_out_linear, laid_out, module.bias)  # type: ignore[method-assign]


def _laid_out_linear(weight: torch.Tensor, bias: torch.Tensor | None, inputs: torch.Tensor) -> torch.Tensor:
    outputs: torch.Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return outputs
