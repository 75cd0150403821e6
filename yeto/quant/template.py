"""A layout taken from an existing quantized checkpoint: its names, dtypes, files and config."""

import re
from pathlib import Path
from typing import Literal

from yeto.errors import BadInput, some
from yeto.families import model_type, text_config
from yeto.quant.awq import FOLDED_KEY
from yeto.quant.files.checkpoint import Checkpoint
from yeto.quant.files.tensor_file import FLOATS, StoredTensor
from yeto.quant.files.weights import Weight, stored_weights
from yeto.quant.layout import Layout, Output
from yeto.quant.quantization_config import WeightBits
from yeto.quant.source import Source, require_matrix

_DTYPES_THAT_HOLD = {"codes": ("I8",), "scales": ("BF16", "F32"), "values": FLOATS}
_SAME_IN_BOTH = ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size", "tie_word_embeddings")


def template_layout(source: Source, folder: Path) -> Layout:
    template = Checkpoint.open(folder)
    bits = WeightBits(template)

    def another_model(cause: str) -> BadInput:
        return BadInput(
            f"{folder}: is a template of another model: {cause}. Name a quantized copy of the source's base."
        )

    theirs, ours = (
        {**text_config(config), "model_type": model_type(config)} for config in (template.config, source.config)
    )
    for key in ("model_type", *_SAME_IN_BOTH):
        if key in theirs and key in ours and theirs[key] != ours[key]:
            raise another_model(f"its {key} is {theirs[key]!r}, and the source's is {ours[key]!r}")
    # A template may keep experts fused as the source does, where nothing is folded into them.
    available = source.weights if source.config.get(FOLDED_KEY) else stored_weights(source.checkpoint) | source.weights
    outputs = []
    carried = []
    for name, tensor in template.tensors.items():
        owner, holds = _role(template, tensor)
        weight = available.get(owner)
        if weight is None:
            carried.append(name)
            outputs.append(
                Output(
                    name, tensor.dtype, tensor.shape, tensor.path.name, Weight(name, tensor.shape, tensor.dtype, tensor)
                )
            )
            continue
        if template.tensors[owner].shape != weight.shape or (holds == "scales" and tensor.elements != weight.rows):
            raise another_model(f"its {name} is {list(tensor.shape)}, and the source's {owner} is {list(weight.shape)}")
        if holds != "values":
            require_matrix(weight)
        if tensor.dtype != weight.dtype and tensor.dtype not in _DTYPES_THAT_HOLD[holds]:
            raise another_model(f"its {name} is {tensor.dtype}, which cannot hold the source's {holds}")
        width = 0 if holds == "values" else bits.of(owner.removesuffix(".weight"))
        outputs.append(Output(name, tensor.dtype, tensor.shape, tensor.path.name, weight, holds, width))
    unused = [
        name for name, weight in source.weights.items() if not {name, weight.stored.name} & template.tensors.keys()
    ]
    unused = [name for name in unused if not (name == "lm_head.weight" and ours.get("tie_word_embeddings"))]
    if unused:
        raise another_model(f"it lacks {some(unused)}")
    stale = _in_trained_layers(carried, source)
    if stale:
        raise another_model(f"the source lacks {some(stale)}, in layers that it does have")
    config = {key: value for key, value in template.config.items() if key != FOLDED_KEY}
    if source.config.get(FOLDED_KEY):
        config[FOLDED_KEY] = True
    return Layout.of(outputs, config, template.companions() | source.checkpoint.companions(), sorted(carried))


def _role(template: Checkpoint, tensor: StoredTensor) -> tuple[str, Literal["values", "codes", "scales"]]:
    owner = template.tensors.get(tensor.name.removesuffix("_scale"), tensor)
    if owner.dtype == "I8" and f"{owner.name}_scale" in template.tensors:
        return owner.name, "codes" if owner is tensor else "scales"
    return tensor.name, "values"


def _in_trained_layers(carried: list[str], source: Source) -> list[str]:
    """Linears that would serve the template's old values among trained ones. A whole dropped layer is no such case."""
    matches = (re.match(r".*\blayers\.\d+\.", name) for name in source.weights)
    trained_layers = tuple({match[0] for match in matches if match})
    return [name for name in carried if name.endswith("_proj.weight") and name.startswith(trained_layers)]
