"""Which release format each sampler island gets, and which models the loop can train."""

from typing import Any

from yeto.config.job import Format, Job
from yeto.config.nodes import Inventory, Island
from yeto.errors import BadInput
from yeto.families import expert_count, family_of, has_experts, model_type, trains_packed
from yeto.families.attention import attention_sizes
from yeto.plan.vllm_features import has_fp8, lacks_cutlass_int8
from yeto.quant.checkpoint import text_config
from yeto.quant.source import refuse_if_quantized

SMALLEST_FIRST: tuple[Format, ...] = ("w4a8", "w8a8", "fp8", "bf16")


def loadable(island: Island, config: dict[str, Any]) -> tuple[Format, ...]:
    """The default first. Ascend takes W4A8 for routed experts only, and vLLM elsewhere has no kernel for it."""
    if not island.runs_vllm:
        return SMALLEST_FIRST
    if island.family == "npu" and has_experts(config):
        return ("w4a8", "w8a8", "bf16")
    if lacks_cutlass_int8(island):
        return ("fp8", "w8a8", "bf16")
    return ("w8a8", "fp8", "bf16") if has_fp8(island) else ("w8a8", "bf16")


def island_format(island: Island, config: dict[str, Any] | None) -> Format:
    """Without the model's config, the answer is provisional."""
    choices = loadable(island, {"num_experts": 1} if config is None else config)
    if island.format not in (None, *choices):
        if island.format == "fp8":
            raise BadInput(
                f"the island {island.name!r} asks for fp8, which needs NVIDIA cards from Ada or Hopper on. "
                f"Use `format: {choices[0]}`."
            )
        kind = "a dense model" if island.family == "npu" else "any model"
        raise BadInput(
            f"the island {island.name!r} asks for {island.format}, which vLLM on {island.family} does not load for "
            f"{kind}. Use `format: {choices[0]}`."
        )
    return island.format or choices[0]


def _parallelism_problem(job: Job, config: dict[str, Any], trainer: Island) -> str | None:
    settings = job.trainer
    text = text_config(config)
    ranks = sum(len(member.cards) for member in trainer.working)
    for key in ("shard_ranks", "sequence_parallel", "expert_parallel"):
        size = getattr(settings, key) or 1
        if ranks % size:
            return f"trainer.{key} is {size}, which does not divide the trainer's {ranks} ranks. Change one of the two."
        for spare in (member for member in trainer.members if member.node.spare):
            if any((len(spare.cards) - len(member.cards)) % size for member in trainer.working):
                return (
                    f"trainer.{key} is {size}, which would not divide the ranks once the spare {spare.node.name} "
                    "takes over. Give it as many cards as the other trainer nodes."
                )
    if settings.sequence_parallel > 1 and not trains_packed(config):
        return (
            "trainer.sequence_parallel needs attention that yeto computes itself, and this model's needs the whole "
            "sequence on one rank. Remove that key."
        )
    for heads in attention_sizes(config).head_counts:
        if heads % settings.sequence_parallel:
            return (
                f"trainer.sequence_parallel is {settings.sequence_parallel}, which does not divide its {heads} heads. "
                "Choose a divisor, or remove that key."
            )
    expert_ranks = settings.expert_parallel or 1
    if expert_ranks > 1 and not has_experts(config):
        return f"trainer.expert_parallel is {expert_ranks}, and it has no experts. Remove that key."
    for count, what in ((expert_count(config), "experts"), (settings.shard_ranks or 0, "trainer.shard_ranks")):
        if count % expert_ranks:
            return (
                f"trainer.expert_parallel is {expert_ranks}, which does not divide the {count} {what}. "
                "Choose a divisor, or remove that key."
            )
    layers = text.get("num_hidden_layers", 0)
    if (settings.train_layers or 0) > layers:
        return f"trainer.train_layers is {settings.train_layers}, and it has {layers} layers. Lower that."
    if not settings.freeze_vision and "vision_config" not in config:
        return "trainer.freeze_vision is false, and it has no vision tower. Remove that key."
    return None


def require_trainable(job: Job, config: dict[str, Any], inventory: Inventory) -> None:
    refuse_if_quantized(config, job.model)
    family_of(config)
    text = text_config(config)
    if text.get("is_encoder_decoder") or not all(text.get(key) for key in ("num_hidden_layers", "num_attention_heads")):
        raise BadInput(f"{job.model}: {model_type(config)} is not a decoder in Llama's layout. Use another model.")
    problem = _parallelism_problem(job, config, inventory.trainer)
    if problem:
        raise BadInput(f"{job.model}: {problem}")
    context = text.get("max_position_embeddings")
    wanted = job.rollout.max_prompt_tokens + job.rollout.max_new_tokens
    if isinstance(context, int) and job.rollout.max_new_tokens >= context:
        raise BadInput(
            f"{job.model}: has a context of {context} tokens, and the job asks for {wanted}. "
            "Lower rollout.max_new_tokens."
        )
