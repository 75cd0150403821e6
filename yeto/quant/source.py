"""An unquantized model, and the layout of each format that is made from it."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from yeto.errors import BadInput
from yeto.families import family_of, is_router, is_vision, target_patterns
from yeto.quant.awq import FOLDED_KEY, fold_factors
from yeto.quant.checkpoint import CONFIG, Checkpoint, text_config
from yeto.quant.grid import FP8, WEIGHT_BITS, Scheme
from yeto.quant.layout import Layout, Output
from yeto.quant.quantization_config import quantization_config
from yeto.quant.tensor_file import FLOATS
from yeto.quant.weights import Weight, model_weights, stored_weights


def refuse_if_quantized(config: dict[str, Any], where: object) -> None:
    settings = text_config(config).get("quantization_config")
    method = settings.get("quant_method", "unknown") if isinstance(settings, dict) and settings else None
    if method not in (None, "fp8"):
        raise BadInput(f"{where}: is already quantized ({method}). Start from the BF16, FP16, FP32 or FP8 model.")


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
        for name, tensor in checkpoint.tensors.items():
            if name.endswith(("weight", "weight_packed")) and tensor.dtype[0] in "IU":
                raise BadInput(
                    f"{tensor.path}: {name} is already quantized ({tensor.dtype}). Start from the BF16 model."
                )
        weights = model_weights(checkpoint)
        config = {key: value for key, value in checkpoint.config.items() if key != "quantization_config"}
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
        family = family_of(self.config)
        targeted = re.compile("|".join(target_patterns(self.config, scheme)))
        outputs = []
        for name, weight in self.weights.items():
            file = weight.stored.path.name
            if name.endswith(".weight") and targeted.match(name.removesuffix(".weight")) and not is_vision(name):
                require_matrix(weight)
                bits = WEIGHT_BITS[scheme]
                outputs.append(
                    Output(name, "F8_E4M3" if bits == FP8 else "I8", weight.shape, file, weight, "codes", bits)
                )
                outputs.append(Output(f"{name}_scale", "BF16", (weight.rows, 1), file, weight, "scales", bits))
            else:
                outputs.append(
                    Output(name, "F32" if is_router(family, name) else weight.dtype, weight.shape, file, weight)
                )
        if len(outputs) == len(self.weights):
            raise BadInput(
                f"{self.checkpoint.folder}: has no linear that {scheme} quantizes; none matches {targeted.pattern}. "
                "Check the model, or add its family to yeto/families/."
            )
        config = {**self.config, "quantization_config": quantization_config(self.config, scheme)}
        return Layout.of(outputs, config, self.checkpoint.companions(), [])


def require_matrix(weight: Weight) -> None:
    if len(weight.shape) < 2 or weight.dtype not in FLOATS or not weight.elements:
        raise BadInput(
            f"{weight.stored.path}: {weight.name} is {weight.dtype} {list(weight.shape)}, not a linear's matrix. "
            "Save the model again."
        )
