"""A stand-in for torch_npu, with which vllm-ascend's weight processing runs on a CPU.

The card's own layout is modelled as new storage with the same values. What is only named on import is a mock.
"""

from unittest.mock import MagicMock

import torch

FRACTAL_NZ = 29
npu_fusion_attention = float4_e2m1fn_x2 = hifloat8 = float8_e8m0fnu = MagicMock()
torch.npu = MagicMock()
torch.Tensor.npu = lambda tensor: tensor


def npu_format_cast(tensor, format):
    assert format == FRACTAL_NZ and tensor.is_contiguous()
    return tensor.clone()
