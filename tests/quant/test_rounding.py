"""The grid's values in a plain checkpoint, against what the engine makes of the quantized one."""

import shutil

import pytest
import torch

from tests.support.models import load_reference, reference_grid, rewrite, tensors_of
from yeto.modeling.devices import HOST, Device
from yeto.modeling.kernels import Kernels
from yeto.modeling.quantized.served_model import ServedModel
from yeto.quant.api import requant
from yeto.quant.grid_values import round_in_place


def engines_weights(folder):
    served = ServedModel(folder, Device(HOST, torch.float32, Kernels()), packed=False, int8_activations=False)
    return dict(served.model.named_parameters())


@pytest.mark.parametrize("scheme", ["w4a8", "w8a8", "fp8"])
@pytest.mark.parametrize("family", ["llama", "qwen2_moe", "granitemoe", "qwen3_vl_moe"])
def test_rounded_weights_are_those_that_an_engine_serves(tmp_path, tiny, family, scheme):
    rounded = shutil.copytree(tiny(family), tmp_path / "rounded")
    requant(tiny(family), tmp_path / "quantized", scheme=scheme)

    round_in_place(rounded, scheme)

    served = engines_weights(tmp_path / "quantized")
    for name, weight in load_reference(rounded).named_parameters():
        assert torch.equal(weight, served[name]), name


def test_experts_that_are_stored_transposed_are_rounded_by_their_outputs(tmp_path, tiny):
    def transposed(tensors):
        return {name: tensor.mT if tensor.dim() == 3 else tensor for name, tensor in tensors.items()}

    folder = rewrite(tiny("granitemoe"), tmp_path / "turned", transposed)
    before = tensors_of(tiny("granitemoe"))

    round_in_place(folder, "w4a8")

    experts = {name: tensor for name, tensor in tensors_of(folder).items() if tensor.dim() == 3}
    assert len(experts) == 4
    for name, tensor in experts.items():
        codes, scales = reference_grid(before[name], 4)
        assert torch.equal(tensor.mT, codes * scales)
