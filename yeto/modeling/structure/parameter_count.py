"""A model's parameters by name and shape, counted on the meta device."""

import math
from typing import Any

import torch

from yeto.exchange.models.parameter_shapes import ParameterShapes
from yeto.modeling.moe.experts import stack_expert_rows
from yeto.modeling.structure.meta_model import build_empty


def count(config: dict[str, Any]) -> ParameterShapes:
    with torch.device("meta"):
        return shapes_of(build_empty(config, torch.bfloat16, packed=False))


def shapes_of(model: Any) -> ParameterShapes:
    """As the trainer shards them. It stacks the rows of the model's experts."""
    stack_expert_rows(model)
    return ParameterShapes(
        shapes={name: (len(parameter), math.prod(parameter.shape[1:])) for name, parameter in model.named_parameters()}
    )
