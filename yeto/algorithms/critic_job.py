"""The settings by which the trainer builds a critic, and the plan counts it."""

from typing import Any

from yeto.config.algorithm import AlgorithmConfig
from yeto.config.job import Job
from yeto.config.sections.trainer import TrainerConfig
from yeto.families import config_number


class _FrozenAttention(TrainerConfig):
    @property
    def freezes_attention(self) -> bool:
        return True


def critic_job(job: Job, policy_config: dict[str, Any], critic_config: dict[str, Any]) -> Job:
    """The critic as the only model of a job. It has the policy's layout, optimizer and LoRA, and a frozen tower."""
    kind = _FrozenAttention if job.critic.freeze_attention else TrainerConfig
    changes: dict[str, Any] = {"freeze_vision": True}
    if job.trainer.recomputed_layers:  # the same share, or a deeper critic would keep all its further layers
        policy_layers = config_number(policy_config, "num_hidden_layers")
        critic_layers = config_number(critic_config, "num_hidden_layers")
        changes["recomputed_layers"] = -(-job.trainer.recomputed_layers * critic_layers // policy_layers)
    trainer = kind.model_construct(**dict(job.trainer)).model_copy(update=changes)
    model = job.critic.model or job.model
    return job.model_copy(update={"model": model, "trainer": trainer, "algorithm": AlgorithmConfig(), "teacher": None})
