"""A plan, as the settings of verl's FSDP2."""

from typing import Any

from yeto.config.job import Job
from yeto.config.nodes import Inventory


def verl_overrides(plan: dict[str, Any], inventory: Inventory, job: Job) -> list[str]:
    """verl's `optimizer_offload` does not lower a step's peak, so either of our modes needs its `offload_policy`."""
    settings = job.trainer
    trainer = inventory.trainer
    sequence_ranks = plan.get("sequence_parallel", settings.sequence_parallel)
    sharding = {
        "model_dtype": "fp32",
        "offload_policy": plan["offload"] != "none",
        "param_offload": False,
        "optimizer_offload": False,
        "reshard_after_forward": True,
        "fsdp_size": settings.shard_ranks or -1,
    }
    actor = {
        "strategy": "fsdp2",
        **{f"fsdp_config.{key}": value for key, value in sharding.items()},
        "ulysses_sequence_parallel_size": sequence_ranks,
        "use_dynamic_bsz": True,
        "ppo_max_token_len_per_gpu": max(
            plan["micro_batch_tokens"],
            -(-(job.rollout.max_prompt_tokens + job.rollout.max_new_tokens) // sequence_ranks),
        ),
        "ppo_mini_batch_size": job.rollout.prompts_per_step // settings.mini_batches,
        "entropy_from_logits_with_chunking": True,
    }
    recomputes = settings.activation_checkpointing  # verl recomputes every layer or none
    others = {
        "ref.strategy": "fsdp2",
        "model.enable_gradient_checkpointing": trainer.family != "cpu" if recomputes is None else recomputes,
        "model.lora_rank": job.lora.rank if job.lora else 0,
        "rollout.n": job.rollout.answers_per_prompt,
    }
    keys = {f"actor.{key}": value for key, value in actor.items()} | others
    critic = {
        "critic.strategy": "fsdp2",
        **{f"critic.fsdp.{key}": value for key, value in sharding.items()},
        "critic.fsdp.ulysses_sequence_parallel_size": sequence_ranks,
        "critic.ppo_max_token_len_per_gpu": actor["ppo_max_token_len_per_gpu"],
        "+critic.ppo_infer_max_token_len_per_gpu": actor["ppo_max_token_len_per_gpu"],  # verl's YAML lacks it
        **{f"critic.{key}": value for key, value in others.items() if key.startswith("model.")},
    }
    return [
        *(f"actor_rollout_ref.{key}={value}" for key, value in keys.items()),
        *(f"{key}={value}" for key, value in critic.items() if job.method.has_critic),
        f"trainer.nnodes={len(trainer.working)}",
        f"trainer.n_gpus_per_node={len(trainer.working[0].cards)}",
    ]
