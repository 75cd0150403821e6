"""An unquantized model, and the layout of each format that is made from it."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from yeto.errors import BadInput
from yeto.families import Scheme, family_with_tensors, is_router, is_vision
from yeto.quant.awq import FOLDED_KEY, fold_factors
from yeto.quant.files.checkpoint import CONFIG, Checkpoint
from yeto.quant.files.encodings import unread_form
from yeto.quant.files.heads import with_true_ties
from yeto.quant.files.tensor_file import FLOATS
from yeto.quant.files.weights import Weight, model_weights, stored_weights
from yeto.quant.grid import FP8, WEIGHT_BITS
from yeto.quant.layout import Layout, Output
from yeto.quant.quantization_config import quantization_config


def refuse_if_quantized(config: dict[str, Any], where: object) -> None:
    form = unread_form(config)
    if form:
        raise BadInput(
            f"{where}: is already quantized ({form}). Start from the BF16, FP16, FP32 or FP8 model, "
            "or from one in MXFP4, NVFP4 or compressed-tensors' packed integers."
        )


def without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    if plain.get("text_config"):
        plain["text_config"] = without_quantization(plain["text_config"])
    return plain


@dataclass(frozen=True)
class Source:
    checkpoint: Checkpoint
    weights: dict[str, Weight]
    config: dict[str, Any]
    """The checkpoint's, as it describes `weights`: dequantized, and maybe smoothed."""

    @classmethod
    def open(cls, folder: Path, awq: Path | None = None) -> "Source":
        checkpoint = Checkpoint.open(folder)
        refuse_if_quantized(checkpoint.config, folder / CONFIG)
        weights = model_weights(checkpoint)
        for weight in weights.values():
            stored = weight.stored
            is_unpacked = weight.encoding and weight.encoding.packing
            if stored.dtype[0] in "IU" and not is_unpacked and (weight.encoding or weight.name.endswith("weight")):
                raise BadInput(
                    f"{stored.path}: {stored.name} is already quantized ({stored.dtype}). Start from the BF16 model."
                )
        config = with_true_ties(without_quantization(checkpoint.config), weights)
        if awq:
            weights = fold_factors(awq, config, weights)
            config[FOLDED_KEY] = True
        return cls(checkpoint, weights, config)

    def unquantized_layout(self) -> Layout:
        """The base checkpoint's own names and shapes. Fused experts stay fused, and only a trainer can fill them."""
        outputs = []
        for name, stored in stored_weights(self.checkpoint).items():
            weight = self.weights.get(name, stored)
            outputs.append(Output(name, weight.dtype, weight.shape, weight.stored.path.name, weight))
        return Layout.of(outputs, self.config, self.checkpoint.companions(), [])

    def quantized_layout(self, scheme: Scheme) -> Layout:
        """Each tensor stays in the file that it came from."""
        family = family_with_tensors(self.config, self.weights)
        targets = family.quantized_modules(self.config, scheme)
        targeted = re.compile("|".join(targets))
        outputs = []
        for name, weight in self.weights.items():
            file = weight.stored.path.name
            if name.endswith("weight") and targeted.match(name.removesuffix(".weight")) and not is_vision(name):
                require_matrix(weight)
                outputs += _codes_and_scales(weight, file, WEIGHT_BITS[scheme], transposed=family.transposes_codes)
            else:
                outputs.append(
                    Output(name, "F32" if is_router(family, name) else weight.dtype, weight.shape, file, weight)
                )
        if len(outputs) == len(self.weights):
            raise BadInput(
                f"{self.checkpoint.folder}: has no linear that {scheme} quantizes; none matches {targeted.pattern}. "
                "Serve it in BF16."
            )
        config = {**self.config, "quantization_config": quantization_config(self.config, scheme, targets)}
        return Layout.of(outputs, config, self.checkpoint.companions(), [])


def _codes_and_scales(weight: Weight, file: str, bits: int, *, transposed: bool) -> list[Output]:
    codes_shape = weight.shape[::-1] if transposed else weight.shape
    scales_shape = (1, weight.rows) if transposed else (weight.rows, 1)
    return [
        Output(weight.name, "F8_E4M3" if bits == FP8 else "I8", codes_shape, file, weight, "codes", bits, transposed),
        Output(f"{weight.name}_scale", "BF16", scales_shape, file, weight, "scales", bits),
    ]


def require_matrix(weight: Weight) -> None:
    if len(weight.shape) < 2 or weight.dtype not in FLOATS or not weight.elements:
        raise BadInput(
            f"{weight.stored.path}: {weight.name} is {weight.dtype} {list(weight.shape)}, not a linear's matrix. "
            "Save the model again."
        )
