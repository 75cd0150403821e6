"""Which tensors must change together for an AWQ fold to leave the model's function as it was."""

import re
from dataclasses import dataclass
from typing import Any

from yeto.families import family_of, is_vision, model_type, text_config
from yeto.quant.files.weights import Weight

_ATTENTION = ("self_attn.", "linear_attn.")
# Every matrix of a block must be on one of its two lists, or we can't know that a fold is complete.
_READS_ATTENTION_INPUT = re.compile(
    r"([qkvb]_proj|[qfg]_a_proj|kv_a_proj_with_mqa|in_proj_(a|b|z|qkv)|indexer\.(wk|weights_proj))\.weight"
    r"|indexer\.index_kpool_compress_gate"
)
_INSIDE_ATTENTION = re.compile(r"(o_proj|out_proj|(q|kv|f|g)_b_proj|([qkv]_)?conv1d|indexer\.wq_b)\.weight|.*_ape")
_READS_BLOCK_INPUT = re.compile(
    r"((experts\.\d+|shared_experts?)\.)?(gate|up)_proj\.weight|(gate|router(\.layer)?|shared_expert_gate)\.weight"
)
_INSIDE_BLOCK = re.compile(r"((experts\.\d+|shared_experts?)\.)?down_proj\.weight")
_LAYER = re.compile(r"(.*\blayers\.\d+\.)(.+)")


class NotFoldable(Exception):
    """Folding at this module would change the function, or can't be shown not to."""


@dataclass(frozen=True)
class Smoothing:
    divided: list[str]
    """The smoothed module's weight, and its bias if it has one."""
    readers: list[str]
    """The weights whose columns are multiplied."""
    offset: float = 0.0


class SmoothingRules:
    def __init__(self, config: dict[str, Any], weights: dict[str, Weight]) -> None:
        self.config = config
        self.weights = weights
        self.family = family_of(config)
        self.layers: dict[str, list[str]] = {}
        for name in weights:
            match = _LAYER.fullmatch(name)
            if match:
                self.layers.setdefault(match[1], []).append(match[2])

    def at(self, module: str) -> Smoothing:
        match = _LAYER.fullmatch(module)
        if f"{module}.weight" not in self.weights:
            raise NotFoldable("the model has no such module")
        if self.family.norm_offset is None:
            raise NotFoldable(f"the layers of model_type {model_type(self.config)!r} are not known to yeto")
        if not match or is_vision(module):
            raise NotFoldable("it is not in a decoder layer")
        layer = match[1]
        part = match[2]
        readers = [layer + name for name in self._readers(layer, part)]
        width = self.weights[f"{module}.weight"].shape[0]
        if not readers or any(name not in self.weights or self.weights[name].columns != width for name in readers):
            raise NotFoldable("its output is not the input of its readers, channel for channel")
        divided = [name for name in (f"{module}.weight", f"{module}.bias") if name in self.weights]
        return Smoothing(divided, readers, self.family.norm_offset if part.endswith("norm") else 0.0)

    def _readers(self, layer: str, part: str) -> list[str]:
        names = self.layers[layer]
        if part == "input_layernorm":
            return self._matrices(layer, _ATTENTION, _READS_ATTENTION_INPUT, _INSIDE_ATTENTION)
        if part == "post_attention_layernorm":
            return self._matrices(layer, (f"{self.family.block}.",), _READS_BLOCK_INPUT, _INSIDE_BLOCK)
        if part == "self_attn.q_a_layernorm":
            return [name for name in names if name in ("self_attn.q_b_proj.weight", "self_attn.indexer.wq_b.weight")]
        if part == "self_attn.kv_a_layernorm":
            return ["self_attn.kv_b_proj.weight"]
        if part == "self_attn.v_proj" and self.family.plain_attention:
            return ["self_attn.o_proj.weight"]
        if part.endswith(".up_proj"):
            if text_config(self.config).get("swiglu_limit") or self.family.clamps_up_projection:
                raise NotFoldable(
                    "this model clamps the up projection at swiglu_limit, and scaling would move the clamp"
                )
            return [part.removesuffix("up_proj") + "down_proj.weight"]
        raise NotFoldable("only a layer's norms, v_proj and up_proj pass a factor on unchanged")

    def _matrices(
        self, layer: str, blocks: tuple[str, ...], readers: re.Pattern[str], others: re.Pattern[str]
    ) -> list[str]:
        matrices = []
        for name in self.layers[layer]:
            if name.startswith(blocks) and len(self.weights[layer + name].shape) > 1:
                inner = name.partition(".")[2]
                if readers.fullmatch(inner):
                    matrices.append(name)
                elif not others.fullmatch(inner):
                    raise NotFoldable(f"yeto cannot tell whether {layer}{name} reads its output")
        return matrices
