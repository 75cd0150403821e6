import numpy as np
import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import quantize
from compressed_tensors.quantization.utils import calculate_qparams
from hypothesis import given
from hypothesis import strategies as st

from tests.support.models import reference_grid
from yeto.modeling.arrays import to_numpy, to_torch
from yeto.modeling.quantized import grid as torch_grid
from yeto.modeling.quantized.activations import round_activations
from yeto.quant.api import quantize_rows
from yeto.quant.files.tensor_file import BF16
from yeto.quant.files.weights import Fold, _folded
from yeto.quant.grid import FP8


@st.composite
def matrices(draw):
    """Odd sizes, of ordinary weights, exact ties, subnormals, or any finite bits. One row is zero."""
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    shape = draw(st.integers(2, 9)), draw(st.integers(1, 200))
    signs = random.integers(0, 2, shape, dtype=np.uint16) << 15
    kinds = [
        random.normal(0, 0.02, shape).astype(BF16),
        (random.integers(-15, 16, shape) / 2).astype(BF16),
        (random.integers(0, draw(st.sampled_from([3, 0x80, 0x400])), shape, dtype=np.uint16) | signs).view(BF16),
        (random.integers(0, 0x7F80, shape, dtype=np.uint16) | signs).view(BF16),
    ]
    values = draw(st.sampled_from(range(4)).map(kinds.__getitem__))
    values[0] = 0
    return to_torch(values)


def native(values, bits, divide):
    return tuple(map(to_torch, quantize_rows(to_numpy(values), bits, divide)))


def same(first, second):
    return all(a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize("divide", ["fp32", "bf16"])
def test_known_rows(divide):
    codes, scales = native(torch.tensor([[7.5, -7.5, 0.5, 1.5, 2.5, -0.5, -3.5, 0], [0] * 8]), 4, divide)
    assert codes.tolist() == [[7, -8, 0, 2, 2, 0, -4, 0], [0] * 8]
    assert scales.tolist() == [[1], [0.0078125]]


@given(matrices(), st.sampled_from([4, 8]))
def test_fp32_division_equals_the_plain_rule(values, bits):
    assert same(native(values, bits, "fp32"), reference_grid(values, bits))


@given(matrices(), st.sampled_from([4, 8]))
def test_bf16_division_equals_compressed_tensors(values, bits):
    arguments = QuantizationArgs(num_bits=bits, type="int", symmetric=True, strategy="channel")
    scale, zero = calculate_qparams(values.amin(1, keepdim=True), values.amax(1, keepdim=True), arguments)
    assert same(native(values, bits, "bf16"), (quantize(values, scale, zero, arguments, dtype=torch.int8), scale))


@given(matrices())
def test_fp8_equals_compressed_tensors(values):
    arguments = QuantizationArgs(num_bits=8, type="float", symmetric=True, strategy="channel")
    scale, _ = calculate_qparams(values.amin(1, keepdim=True), values.amax(1, keepdim=True), arguments)
    theirs = quantize(values, scale, None, arguments, dtype=torch.float8_e4m3fn)
    codes, scales = native(values, FP8, "bf16")
    assert same((codes, scales), (theirs.view(torch.int8), scale))
    assert torch_grid.dequantize(codes, scales, torch.float32, FP8).equal(theirs.float() * scale.float())


def test_fp8_activations_are_rounded_as_torch_rounds_them():
    values = torch.randn(50, 300, generator=torch.Generator().manual_seed(0)) ** 5
    scales = values.abs().amax(1, keepdim=True) / 448
    assert round_activations(values, FP8).equal((values / scales).to(torch.float8_e4m3fn).float() * scales)


@given(
    matrices(), st.sampled_from([4, 8, FP8]), st.sampled_from(["fp32", "bf16"]), st.integers(0, 8), st.integers(1, 8)
)
def test_torch_and_any_slice_of_rows_equal_the_kernel(values, bits, divide, start, count):
    whole, rows = native(values, bits, divide), slice(start, start + count)
    assert same(torch_grid.quantize_rows(values, bits, divide), whole)
    assert same(native(values[rows], bits, divide), [each[rows] for each in whole])


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_values_that_are_not_finite_are_refused(bad):
    with pytest.raises(ValueError, match="NaN or infinity"):
        quantize_rows(np.array([[1, bad, 2]], np.float32), 4)


def test_a_fold_is_rounded_once():
    """Just above a tie of BF16, by less than FP32 can hold."""
    factors = np.array([1 + 2**-8 + 2**-40, 1 + 2**-8, 1 + 3 * 2**-8 - 2**-40])
    assert _folded(np.ones((1, 3), BF16), Fold(columns=factors), 0, BF16).tolist() == [[1 + 2**-7, 1, 1 + 2**-7]]


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("divide", ["fp32", "bf16"])
def test_the_kernels_shortcut_equals_a_division_for_every_pair_of_values(bits, divide):
    """Each row has one of BF16's 128 mantissas as its largest value, and every smaller value down to 2^-14 of it."""
    magnitudes = (np.arange(0x3F80, 0x4000)[:, None] - np.arange(14 * 128)).astype(np.uint16)
    values = to_torch(np.hstack([magnitudes, magnitudes | 0x8000]).view(BF16))
    assert same(native(values, bits, divide), torch_grid.quantize_rows(values, bits, divide))
