"""`python -m yeto.modeling.counting`: a model's config.json on stdin, and its parameter shapes on stdout."""

import json
import math
import sys
from typing import Any

import torch

from yeto.exchange.parameter_shapes import ParameterShapes
from yeto.modeling.building import build_empty
from yeto.modeling.experts import stack_expert_rows


def count(config: dict[str, Any]) -> ParameterShapes:
    with torch.device("meta"):
        return shapes_of(build_empty(config, torch.bfloat16, packed=False))


def shapes_of(model: Any) -> ParameterShapes:
    """As the trainer shards them. It stacks the rows of the model's experts."""
    stack_expert_rows(model)
    return ParameterShapes(
        shapes={name: (len(parameter), math.prod(parameter.shape[1:])) for name, parameter in model.named_parameters()}
    )


if __name__ == "__main__":
    try:
        print("\n" + count(json.load(sys.stdin)).model_dump_json())
    except Exception as error:  # a config class may raise anything
        sys.exit(" ".join(str(error).split()) or type(error).__name__)
