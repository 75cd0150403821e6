"""A job from verl's overrides, with each one that could not be carried over, and why."""

import fnmatch
import os.path
from dataclasses import dataclass, field
from typing import Any

import yaml
from pydantic import ValidationError

from yeto.config.job import Job
from yeto.config.verl_script import Override

_ACTOR = "actor_rollout_ref.actor."
_ROLLOUT = "actor_rollout_ref.rollout."
_MODEL = "actor_rollout_ref.model."
_CORRECTION = "algorithm.rollout_correction."
_SAME_MEANING = {
    f"{_MODEL}path": "model",
    f"{_MODEL}trust_remote_code": "trust_remote_code",
    f"{_MODEL}enable_gradient_checkpointing": "trainer.activation_checkpointing",
    "data.train_files": "data",
    "data.val_files": "validation.data",
    "data.train_batch_size": "rollout.prompts_per_step",
    "data.max_prompt_length": "rollout.max_prompt_tokens",
    "data.max_response_length": "rollout.max_new_tokens",
    "data.prompt_key": "prompts.columns.prompt",
    "data.image_key": "prompts.columns.images",
    "data.reward_fn_key": "prompts.columns.data_source",
    "data.shuffle": "prompts.shuffle",
    "data.seed": "seed",
    f"{_ROLLOUT}n": "rollout.answers_per_prompt",
    f"{_ROLLOUT}temperature": "rollout.temperature",
    f"{_ROLLOUT}val_kwargs.n": "validation.answers_per_prompt",
    f"{_ROLLOUT}val_kwargs.temperature": "validation.temperature",
    f"{_ROLLOUT}val_kwargs.top_p": "validation.top_p",
    f"{_ACTOR}optim.lr": "optimizer.lr",
    f"{_ACTOR}optim.betas": "optimizer.betas",
    f"{_ACTOR}optim.weight_decay": "optimizer.weight_decay",
    f"{_ACTOR}optim.warmup_style": "optimizer.schedule",
    f"{_ACTOR}optim.lr_scheduler_type": "optimizer.schedule",
    f"{_ACTOR}optim.clip_grad": "optimizer.grad_clip",
    f"{_ACTOR}grad_clip": "optimizer.grad_clip",
    f"{_ACTOR}loss_agg_mode": "algorithm.aggregation",
    f"{_ACTOR}clip_ratio_low": "algorithm.clip_low",
    f"{_ACTOR}clip_ratio_high": "algorithm.clip_high",
    f"{_ACTOR}clip_ratio_c": "algorithm.dual_clip",
    f"{_ACTOR}entropy_coeff": "algorithm.entropy_bonus",
    "algorithm.norm_adv_by_std_in_grpo": "algorithm.normalize_advantages",
    "algorithm.filter_groups.enable": "algorithm.filter_groups",
    f"{_CORRECTION}rollout_is": "algorithm.importance",
    f"{_CORRECTION}rollout_is_threshold": "algorithm.importance_cap",
    f"{_CORRECTION}rollout_is_batch_normalize": "algorithm.normalize_importance",
    "async_training.staleness_threshold": "rollout.staleness",
    "async_training.trigger_parameter_sync_step": "release.every",
    "async_training.partial_rollout": "rollout.partial",
    "trainer.total_epochs": "epochs",
    "trainer.total_training_steps": "steps",
    "trainer.max_actor_ckpt_to_keep": "checkpoint.keep",
}
_OFF_UNLESS_POSITIVE = {
    "trainer.save_freq": "checkpoint.every",
    "trainer.test_freq": "validation.every",
    f"{_ACTOR}optim.lr_warmup_steps": "optimizer.warmup_steps",
}
_VERLS_DEFAULTS = {
    "rollout.prompts_per_step": 1024,
    "rollout.max_prompt_tokens": 512,
    "rollout.max_new_tokens": 512,
    "rollout.staleness": 0,
    "reward": "auto",
}
"""Where they differ from yeto's."""
_ALREADY_SO = {
    "algorithm.use_kl_in_reward": False,
    "trainer.critic_warmup": 0,
    "trainer.val_before_train": True,
    "data.filter_overlong_prompts": True,
    "data.truncation": "error",
    f"{_ROLLOUT}name": "vllm",
    f"{_ROLLOUT}top_p": 1,
    f"{_ROLLOUT}top_k": -1,
}
_CAUSES = {
    "algorithm.use_kl_in_reward": "yeto has the KL only as a loss, algorithm.kl_weight",
    "*.top_[pk]": "truncated sampling would bias the importance weights",
    "critic.*": "yeto has no critic",
    "*micro_batch_size*": "the plan sizes micro-batches by their tokens",
    "*max_token_len*": "the plan sizes micro-batches by their tokens",
    "*.use_dynamic_bsz": "sequences are always packed",
    "*.use_remove_padding": "sequences are always packed",
    "*offload*": "the plan chooses what to offload",
    "*.fsdp_config.*": "the plan chooses the layout",
    "*parallel_size": "the plan chooses the layout",
    "*.megatron.*": "the plan chooses the layout",
    "trainer.n_gpus_per_node": "it belongs in the inventory",
    "trainer.nnodes": "it belongs in the inventory",
    "trainer.device": "it belongs in the inventory",
    "trainer.default_*_dir": "the inventory names the store",
    "trainer.*_name": "give --run to the launch",
    "trainer.resume_*": "a launch under a run's name resumes it",
    "trainer.logger": "`yeto rl track` copies the metrics",
    f"{_ROLLOUT}*": "an engine's settings belong in the inventory, under `engine`",
}
_LOSSES = {"vanilla": None, "gspo": "gspo", "cispo": "cispo"}


@dataclass
class Conversion:
    job: dict[str, Any] = field(default_factory=dict)
    left_out: list[tuple[Override, str]] = field(default_factory=list)


def _nested(flat: dict[str, Any]) -> dict[str, Any]:
    job: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        section = job
        for part in sections:
            section = section.setdefault(part, {})
        section[name] = value
    return {key: job[key] for key in Job.model_fields if key in job}


def _from_here(path: Any) -> Any:
    """A script's relative paths start where it is run, and a job's at its file."""
    if isinstance(path, list):
        return [_from_here(one) for one in path]
    return os.path.abspath(path) if isinstance(path, str) and not path.startswith("~") else path


class _Converter:
    def __init__(self, overrides: list[Override]) -> None:
        self._waiting = {override.key: override for override in overrides}
        self._flat: dict[str, Any] = dict(_VERLS_DEFAULTS)
        self._left_out: list[tuple[Override, str]] = []
        self._values: dict[str, Any] = {}
        for key, override in list(self._waiting.items()):
            if "$" in override.value or "`" in override.value:
                self._leave_out(key, "only running the script would tell its value")
                continue
            try:
                self._values[key] = yaml.safe_load(override.value)
            except (yaml.YAMLError, ValueError, RecursionError):
                self._values[key] = override.value

    def _leave_out(self, key: str, cause: str) -> None:
        if key in self._waiting:
            self._left_out.append((self._waiting.pop(key), cause))

    def _take(self, key: str) -> Any:
        self._waiting.pop(key, None)
        return self._values.get(key)

    def _carry(self, theirs: str, ours: str, value: Any) -> None:
        try:
            Job.model_validate(_nested({"model": "any", ours: value}))
        except ValidationError as failure:
            self._leave_out(theirs, f"{ours} does not take it: {failure.errors()[0]['msg']}")
            return
        self._take(theirs)
        self._flat[ours] = value

    def _carry_if_given(self, theirs: str, ours: str) -> None:
        if self._values.get(theirs) is None:
            self._take(theirs)
        else:
            self._carry(theirs, ours, self._values[theirs])

    def _is_positive(self, key: str) -> bool:
        return isinstance(self._values.get(key), int) and self._values[key] > 0

    def convert(self) -> Conversion:
        for key in ("data.train_files", "data.val_files"):
            self._values[key] = _from_here(self._values.get(key))
        if not self._values["data.val_files"]:
            for theirs, ours in (_SAME_MEANING | _OFF_UNLESS_POSITIVE).items():
                if ours.startswith("validation.") and self._values.get(theirs) is not None:
                    self._leave_out(theirs, "the script gives no data.val_files")
        for theirs, ours in _SAME_MEANING.items():
            self._carry_if_given(theirs, ours)
        for theirs, ours in _OFF_UNLESS_POSITIVE.items():
            if self._is_positive(theirs):
                self._carry_if_given(theirs, ours)
            self._leave_out(theirs, f"{ours} keeps its default")
        self._algorithm()
        self._mini_batches()
        self._reward()
        self._overlong_penalty()
        self._lora()
        if self._take(f"{_ACTOR}strategy") == "megatron":
            self._flat["trainer.backend"] = "megatron"
        if "steps" in self._flat:
            self._flat.pop("epochs", None)
        if "validation.data" not in self._flat:
            self._flat = {key: value for key, value in self._flat.items() if not key.startswith("validation.")}
        for key in list(self._waiting):
            if key not in _ALREADY_SO or self._values[key] != _ALREADY_SO[key]:
                causes = (cause for pattern, cause in _CAUSES.items() if fnmatch.fnmatchcase(key, pattern))
                self._leave_out(key, next(causes, "yeto has no such setting"))
        return Conversion(_nested(self._flat), sorted(self._left_out, key=lambda left: left[0].line))

    def _algorithm(self) -> None:
        estimator = "algorithm.adv_estimator"
        if self._values.get(estimator) in ("grpo", "rloo"):
            self._carry_if_given(estimator, "algorithm.name")
        self._leave_out(estimator, "yeto has grpo and rloo, and THIS JOB USES GRPO")
        mode = f"{_ACTOR}policy_loss.loss_mode"
        if str(self._values.get(mode)) in _LOSSES and self._flat.get("algorithm.name") != "rloo":
            self._flat["algorithm.name"] = _LOSSES[self._take(mode)] or "grpo"
        self._leave_out(mode, "yeto has no such loss, and THIS JOB USES THE CLIPPED ONE. See algorithm.loss")
        if self._flat.get("algorithm.name") == "gspo":
            self._flat.pop("algorithm.aggregation", None)  # verl's GSPO has its own too
        for key in ("algorithm.clip_low", "algorithm.clip_high"):
            if key not in self._flat:
                self._carry_if_given(f"{_ACTOR}clip_ratio", key)
        self._take(f"{_ACTOR}clip_ratio")

        if self._take(f"{_ACTOR}use_kl_loss") is True:
            self._flat["algorithm.kl_weight"] = 0.001
            self._carry_if_given(f"{_ACTOR}kl_loss_coef", "algorithm.kl_weight")
            self._carry_if_given(f"{_ACTOR}kl_loss_type", "algorithm.kl_estimator")
        for key in ("kl_loss_coef", "kl_loss_type"):
            self._leave_out(f"{_ACTOR}{key}", "the script does not turn use_kl_loss on")
        if self._flat.get("algorithm.filter_groups") and self._values.get("algorithm.filter_groups.metric") == "acc":
            self._carry_if_given("algorithm.filter_groups.metric", "algorithm.filter_metric")

    def _mini_batches(self) -> None:
        key = f"{_ACTOR}ppo_mini_batch_size"
        size = self._values.get(key, 256)
        prompts = int(self._flat["rollout.prompts_per_step"])
        if isinstance(size, int) and size > 0 and prompts % size == 0:
            self._carry(key, "trainer.mini_batches", prompts // size)
        self._leave_out(key, f"it does not divide the {prompts} prompts of a step")

    def _reward(self) -> None:
        for prefix in ("custom_reward_function.", "reward.custom_reward_function."):
            if self._values.get(f"{prefix}path"):
                name = self._take(f"{prefix}name") or "compute_score"
                self._flat["reward"] = f"{_from_here(self._take(f'{prefix}path'))}:{name}"

    def _overlong_penalty(self) -> None:
        prefix = "reward_model.overlong_buffer."
        if self._take(f"{prefix}enable") is True:
            self._carry_if_given(f"{prefix}len", "algorithm.overlong_buffer")
            self._carry_if_given(f"{prefix}penalty_factor", "algorithm.overlong_penalty")

    def _lora(self) -> None:
        if self._is_positive(f"{_MODEL}lora_rank"):
            self._flat["lora.alpha"] = 16
            self._carry_if_given(f"{_MODEL}lora_rank", "lora.rank")
            self._carry_if_given(f"{_MODEL}lora_alpha", "lora.alpha")
            if self._values.get(f"{_MODEL}target_modules") == "all-linear":
                self._take(f"{_MODEL}target_modules")
            else:
                self._carry_if_given(f"{_MODEL}target_modules", "lora.targets")


def job_from_verl(overrides: list[Override]) -> Conversion:
    """Of a key that is given twice, the last value counts."""
    return _Converter(overrides).convert()
