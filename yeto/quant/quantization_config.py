"""The `quantization_config` of a compressed-tensors checkpoint: writing ours, and reading a template's."""

from typing import Any

from yeto.errors import BadInput
from yeto.families import AUDIO, VISION, Scheme, has_experts, target_patterns
from yeto.quant.awq import is_target, matches
from yeto.quant.files.checkpoint import CONFIG, Checkpoint
from yeto.quant.grid import ACTIVATION_BITS, FP8, WEIGHT_BITS

# Spelt out at both levels: left to infer it, compressed-tensors picks `pack-quantized`, which Ascend refuses.
_FORMAT = "int-quantized"
_FP8_FORMAT = "float-quantized"
_TOWERS = {"vision_config": VISION, "audio_config": AUDIO}


def quantization_config(config: dict[str, Any], scheme: Scheme, targets: list[str] | None) -> dict[str, Any]:
    bits = WEIGHT_BITS[scheme]
    format = _FP8_FORMAT if bits == FP8 else _FORMAT
    codes = {"type": "float" if bits == FP8 else "int", "symmetric": True}
    group = {
        "targets": [f"re:{pattern}" for pattern in targets or target_patterns(config, scheme)],
        "format": format,
        "weights": {"num_bits": abs(bits), **codes, "strategy": "channel", "dynamic": False},
        "input_activations": {"num_bits": ACTIVATION_BITS, **codes, "strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "quantization_status": "compressed",
        "ignore": ["lm_head", *(f"re:.*{names}.*" for key, names in _TOWERS.items() if key in config)],
        "config_groups": {"group_0": group},
    }


def engine_warning(config: dict[str, Any], scheme: str) -> str | None:
    if scheme == "w4a8" and not has_experts(config):
        return (
            "This model is dense, and neither vLLM-Ascend nor vLLM on an accelerator loads dense w4a8: only yeto's "
            "built-in engine serves it. `--scheme w8a8` loads in both."
        )
    return None


class WeightBits:
    """The width of each quantized linear, by a checkpoint's config groups."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._where = checkpoint.folder / CONFIG
        settings = checkpoint.config.get("quantization_config") or {}
        try:
            groups = [(group, group["weights"]) for group in settings["config_groups"].values()]
            self._targets = [(target, weights["num_bits"]) for group, weights in groups for target in group["targets"]]
            supported = all(
                (group.get("format") or settings["format"]) == _FORMAT
                and (weights["strategy"], weights.get("type", "int"), weights.get("symmetric", True))
                == ("channel", "int", True)
                for group, weights in groups
            ) and all(is_target(target) and bits in (4, 8) for target, bits in self._targets)
        except (KeyError, TypeError, AttributeError):
            supported = False
        if not supported:
            raise BadInput(
                f"{self._where}: is not compressed-tensors `{_FORMAT}` with symmetric int4 or int8 "
                "weights per channel. "
                "Name a checkpoint in that format."
            )

    def of(self, module: str) -> int:
        by_name = (bits for target, bits in self._targets if matches(target, module))
        by_class = (bits for target, bits in self._targets if target == "Linear")
        bits: int | None = next(by_name, None) or next(by_class, None)
        if bits is None:
            raise BadInput(
                f"{self._where}: no config group targets {module}, which is stored quantized. Fix its targets."
            )
        return bits


def stored_format(config: dict[str, Any]) -> str:
    """The scheme of what `requant` writes, and `bf16` for any other model."""
    settings = config.get("quantization_config") or {}
    if settings.get("format") == _FP8_FORMAT:
        return "fp8"
    groups = settings.get("config_groups") or {}
    widths = [group.get("weights", {}).get("num_bits") for group in groups.values()]
    return next((scheme for scheme, bits in WEIGHT_BITS.items() if bits in widths), "bf16")
