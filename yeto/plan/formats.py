"""Which release format each sampler island gets, and which models the loop can train."""

from typing import Any

from yeto.config.job import Format, Job
from yeto.config.nodes import Inventory, Island
from yeto.errors import BadInput
from yeto.hardware.catalog import Family
from yeto.quant.checkpoint import text_config
from yeto.quant.families import family_of, has_experts, model_type
from yeto.quant.source import refuse_if_quantized

SMALLEST_FIRST: tuple[Format, ...] = ("w4a8", "w8a8", "bf16")


def loadable(family: Family, config: dict[str, Any]) -> tuple[Format, ...]:
    """Ascend takes W4A8 for routed experts only, and vLLM on CUDA has no kernel for it."""
    return SMALLEST_FIRST if family == "cpu" or (family == "npu" and has_experts(config)) else SMALLEST_FIRST[1:]


def island_format(island: Island, inventory: Inventory, config: dict[str, Any] | None) -> Format:
    """Without the model's config, the answer is provisional."""
    choices = loadable(island.family, {"num_experts": 1} if config is None else config)
    if island.format not in (None, *choices):
        kind = "a dense model" if island.family == "npu" else "any model"
        raise BadInput(
            f"{inventory.path}: the island {island.name!r} asks for {island.format}, which the "
            f"engine on {island.family} "
            f"does not load for {kind}. Use `format: {choices[0]}`."
        )
    return island.format or choices[0]


def require_trainable(job: Job, config: dict[str, Any]) -> None:
    refuse_if_quantized(config, job.model)
    family_of(config)
    text = text_config(config)
    kinds = set(text.get("layer_types") or ()) - {"full_attention", "sliding_attention"}
    obstacles = [f"{kind} layers" for kind in sorted(kinds)]
    marks = {
        "vision_config": "a vision tower",
        "index_topk": "sparse attention",
        "attn_logit_softcapping": "soft-capped attention",
    }
    obstacles += [what for key, what in {**marks, "is_encoder_decoder": "an encoder"}.items() if text.get(key)]
    if obstacles:
        raise BadInput(
            f"{job.model}: {model_type(config)} has {' and '.join(obstacles)}, which the trainer does not support. "
            "Use a text decoder with full or sliding attention."
        )
    context, wanted = text.get("max_position_embeddings"), job.rollout.max_prompt_tokens + job.rollout.max_new_tokens
    if isinstance(context, int) and job.rollout.max_new_tokens >= context:
        raise BadInput(
            f"{job.model}: has a context of {context} tokens, and the job asks for {wanted}. "
            "Lower rollout.max_new_tokens."
        )
