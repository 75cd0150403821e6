"""Between numpy and torch, neither of which knows the other's BF16."""

import numpy as np
import torch

from yeto.quant.files.tensor_file import BF16, DTYPES, Array


def to_torch(values: Array) -> torch.Tensor:
    if values.dtype == BF16:
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values)


def to_numpy(values: torch.Tensor) -> Array:
    values = values.detach().cpu()
    return values.view(torch.int16).numpy().view(BF16) if values.dtype == torch.bfloat16 else values.numpy()


def torch_dtype(name: str) -> torch.dtype:
    """From safetensors' name for it."""
    return to_torch(np.empty(0, DTYPES[name])).dtype
