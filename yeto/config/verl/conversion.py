"""A job that computes what a script's overrides ask of verl, and all that still differs."""

import math
import os.path
import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from pydantic import ValidationError

from yeto.config.job import Job
from yeto.config.job_file import job_conflicts
from yeto.config.unused_keys import unused_keys
from yeto.config.verl import keys
from yeto.config.verl.keys import ACTOR, CORRECTION, DISTILLATION, MODEL, OPTIM, ROLLOUT
from yeto.config.verl.script import Override, Script

_ESTIMATORS = {"grpo": "grpo", "grpo_vectorized": "grpo", "rloo": "rloo", "rloo_vectorized": "rloo"}
_LOSSES = {"vanilla": None, "gspo": "gspo", "cispo": "cispo", "dppo_tv": "dppo", "dppo_kl": "dppo"}
_DPPO_RATIO_CAP = 20


class UnknownMethod(Exception):
    """The script is for a method that yeto lacks."""

    def __init__(self, override: Override | None, cause: str) -> None:
        super().__init__(cause)
        self.override = override


@dataclass
class ConvertedScript:
    settings: dict[str, Any] = field(default_factory=dict)
    """The job's, by their dotted keys."""
    differences: list[tuple[Override | None, str]] = field(default_factory=list)
    """What changes the learning, and why."""
    harmless: list[str] = field(default_factory=list)
    """The other keys that were not carried over."""


def nested(settings: dict[str, Any]) -> dict[str, Any]:
    job: dict[str, Any] = {}
    for key, value in settings.items():
        *sections, name = key.split(".")
        section = job
        for part in sections:
            if not isinstance(section.get(part), dict):
                section[part] = {}
            section = section[part]
        section[name] = value
    return {key: job[key] for key in Job.model_fields if key in job}


def _from_here(path: Any) -> Any:
    """A script's relative paths start where it is run, and a job's at its file."""
    if isinstance(path, list):
        return [_from_here(one) for one in path]
    return os.path.abspath(path) if isinstance(path, str) and path[:1] not in ("~", "") else path


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and value > 0


def _as_in_rl(key: str) -> str:
    return next(
        (ours + key[len(theirs) :] for theirs, ours in keys.SFT_PREFIXES.items() if key.startswith(theirs)), key
    )


class _Converter:
    """Each method takes its keys out of those that wait. What is left in the end is harmless, or a difference."""

    def __init__(self, script: Script) -> None:
        self._script = script
        self._is_sft = "sft" in script.program or (not script.program and "model.path" in script.overrides)
        self._all = {_as_in_rl(key) if self._is_sft else key: each for key, each in script.overrides.items()}
        self._waiting = dict(self._all)
        self._result = ConvertedScript(dict(keys.SFT_DEFAULTS if self._is_sft else keys.RL_DEFAULTS))
        self._settings = self._result.settings
        self._sources: dict[str, Override] = {}
        """By the job's key, the override that gave its value."""

    def convert(self) -> ConvertedScript:
        if "generation" in self._script.program or self._script.program.endswith("main_eval"):
            raise UnknownMethod(None, f"{self._script.program} trains nothing. To score a model, use `yeto rl eval`")
        if self._matching("async_training.*"):  # it is 0 there, and a step is a number of mini-batches
            self._ignore("data.train_batch_size")
            self._all.pop("data.train_batch_size", None)
        self._carry_tables()
        self._files()
        if self._is_sft:
            self._sft()
        else:
            self._algorithm()
            self._correction()
            self._reward()
            self._batches()
            self._sampling()
        self._schedule()
        self._lora()
        self._layout()
        self._sort_the_rest()
        self._settle_conflicts()
        return self._result

    def _value(self, key: str, default: Any = None) -> Any:
        """`default` if the key is not given, is null or is in doubt."""
        value = self._all[key].value if key in self._all else None
        return default if value is None else value

    def _take(self, key: str, default: Any = None) -> Any:
        if key in self._waiting and self._waiting[key].is_known:
            del self._waiting[key]
        return self._value(key, default)

    def _differs(self, key: str | None, cause: str) -> None:
        self._waiting.pop(key or "", None)
        self._result.differences.append((self._all.get(key or ""), cause))

    def _ignore(self, *theirs: str) -> None:
        self._result.harmless += [self._waiting.pop(key).key for key in theirs if key in self._waiting]

    def _matching(self, pattern: str) -> list[str]:
        return [key for key in self._all if fnmatchcase(key, pattern)]

    def _carry(self, theirs: str, ours: str, value: Any = None) -> None:
        """Give the job's key `value`, or else the script's own, if there is one that it takes."""
        given = self._take(theirs)
        value = given if value is None else value
        if value is None:
            return
        try:
            Job.model_validate(nested({"model": "any", ours: value}))
        except ValidationError as failure:
            self._differs(theirs, f"{ours} does not take it: {failure.errors()[0]['msg']}")
            return
        self._settings[ours] = value
        if theirs in self._all:
            self._sources[ours] = self._all[theirs]

    def _carry_tables(self) -> None:
        for theirs, ours in keys.SAME_MEANING.items():
            self._carry(theirs, ours)
        for theirs, ours in keys.OFF_UNLESS_POSITIVE.items():
            if _is_positive(self._take(theirs)):
                self._carry(theirs, ours)
        for prefix, ours in keys.OPTION_PREFIXES.items():
            for theirs in self._matching(f"{prefix}*"):
                self._carry(theirs, ours + theirs.removeprefix(prefix))

    def _files(self) -> None:
        paths = {"data.train_files": "data", "data.val_files": "validation.data"}
        if str(self._settings.get("model")).startswith("."):
            paths[f"{MODEL}path"] = "model"
        for theirs, ours in paths.items():
            written = self._value(theirs)
            self._carry(theirs, ours, _from_here(written))
            if self._script.changes_folder and _from_here(written) != written:
                self._differs(theirs, f"the script changes its folder, so check the path in `{ours}`")
        has_rows = "validation.data" in self._settings or "data.val_files" in self._waiting
        if has_rows and self._settings.get("validation.data", 0) == self._settings.get("data"):
            self._differs("data.val_files", "those are the training rows. Set validation.hold_out, or name other rows")
            has_rows = False
        for ours in [key for key in self._settings if key.startswith("validation.") and not has_rows]:
            del self._settings[ours]
            if ours == "validation.every":
                self._differs("trainer.test_freq", "the job has no validation.data")

    def _sft(self) -> None:
        length = self._take("data.max_length", 1024)
        if _is_positive(length):  # a row may have the sum of the two
            self._carry("data.max_length", "rollout.max_prompt_tokens", length // 2)
            self._carry("data.max_length", "rollout.max_new_tokens", length - length // 2)
        if "fsdp_sft" in self._script.program:
            self._differs(None, "This older SFT trainer has other defaults. Check `optimizer` and `epochs`")

    def _known(self, key: str, default: str, names: dict[str, Any], what: str) -> Any:
        """What the job calls the script's choice."""
        if key in self._all and not self._all[key].is_known:
            raise UnknownMethod(self._all[key], f"only running the script would tell its {what}. Write it out")
        choice = str(self._take(key, default)).lower()
        if choice not in names:
            raise UnknownMethod(self._all.get(key), f"yeto lacks the {what} {choice}, and takes {', '.join(names)}")
        return names[choice]

    def _algorithm(self) -> None:
        has_rewards = self._teacher()
        estimator_key = "algorithm.adv_estimator"
        estimator = "distill"
        if has_rewards and estimator_key not in self._all:
            raise UnknownMethod(None, f"it names no {estimator_key}, so verl would train a critic, which yeto lacks")
        if has_rewards:
            estimator = self._known(estimator_key, "gae", _ESTIMATORS, "advantage")
        mode_key = f"{ACTOR}policy_loss.loss_mode"
        self._settings["algorithm.name"] = self._known(mode_key, "vanilla", _LOSSES, "loss") or estimator
        if estimator == "grpo":
            self._carry("algorithm.norm_adv_by_std_in_grpo", "algorithm.normalize_advantages")
        elif estimator == "rloo" and self._settings["algorithm.name"] != "rloo":
            self._settings["algorithm.normalize_advantages"] = False
            self._differs(estimator_key, "with this loss, the job's advantages are smaller, by (n - 1) / n")
        self._ignore(estimator_key, "algorithm.norm_adv_by_std_in_grpo")
        self._clip(str(self._value(mode_key)))

        if self._take(f"{ACTOR}use_kl_loss") is True:
            self._carry(f"{ACTOR}kl_loss_coef", "algorithm.kl_weight", self._value(f"{ACTOR}kl_loss_coef", 0.001))
            self._carry(f"{ACTOR}kl_loss_type", "algorithm.kl_estimator")
        else:
            self._ignore(f"{ACTOR}kl_loss_coef", f"{ACTOR}kl_loss_type")
        metric = self._take("algorithm.filter_groups.metric")
        # The built-in rewards score by their accuracy, and not all of them return it by name.
        is_the_score = metric in ("score", "seq_reward", "seq_final_reward") or not self._matching("*function.path")
        if self._settings.get("algorithm.filter_groups") and not is_the_score:
            self._carry("algorithm.filter_groups.metric", "algorithm.filter_metric")

    def _teacher(self) -> bool:
        """Carry over a distillation, and return whether the job learns from rewards."""
        if self._take("distillation.enabled") is not True:
            self._ignore(*self._matching("distillation.*"))
            return True
        paths = self._matching("distillation.teacher_model*.model_path")
        if len({self._all[key].text for key in paths}) > 1:
            raise UnknownMethod(self._all[paths[1]], "yeto distils from one teacher, and not one for each source")
        for key in paths:
            self._carry(key, "teacher")
        # Only these have the gradient of the reverse KL.
        is_policy_gradient = self._take(f"{DISTILLATION}use_policy_gradient") is True
        modes = dict.fromkeys(("k1", "kl") if is_policy_gradient else ("k2", "mse"))
        self._known(f"{DISTILLATION}loss_mode", "k3", modes, "distillation loss")
        if f"{DISTILLATION}loss_max_clamp" not in self._all:
            self._differs(None, "yeto clamps the teacher's advantage at 10, and this script does not")
        if self._take(f"{DISTILLATION}use_task_rewards", True) is True:
            self._carry(f"{DISTILLATION}distillation_loss_coef", "algorithm.distill_weight")
            return True
        if "validation.data" in self._settings or "data.val_files" in self._waiting:
            self._settings["algorithm.reward_weight"] = 0
        else:
            del self._settings["reward"]
        return False

    def _clip(self, mode: str) -> None:
        name = self._settings["algorithm.name"]
        bounds = {}
        for side in ("low", "high"):
            key = f"{ACTOR}clip_ratio_{side}"
            is_null = key in self._all and self._all[key].is_known and self._all[key].value is None
            bound = self._take(f"{ACTOR}clip_ratio", 0.2) if is_null else self._value(key, 0.2)
            bounds[side] = min(bound, 1) if side == "low" and _is_positive(bound) else bound  # no ratio is below 0
            self._take(key)
        if self._value(f"{ACTOR}clip_ratio", 0.2) in bounds.values():
            self._take(f"{ACTOR}clip_ratio")
        elif f"{ACTOR}clip_ratio" in self._waiting:
            self._differs(f"{ACTOR}clip_ratio", "verl goes by clip_ratio_low and clip_ratio_high, and so does the job")
        if name in ("cispo", "dppo"):
            self._settings["algorithm.anchor"] = "proximal"
        if name == "gspo":  # verl's has an aggregation of its own too
            self._settings.pop("algorithm.aggregation", None)
        if name != "dppo":
            for side, bound in bounds.items():
                if bound != 0.2 or name in ("gspo", "cispo"):
                    self._carry(f"{ACTOR}clip_ratio_{side}", f"algorithm.clip_{side}", bound)
            self._carry(f"{ACTOR}clip_ratio_c", "algorithm.dual_clip")
            return
        self._settings["algorithm.divergence"] = mode.lower().removeprefix("dppo_")
        self._carry(f"{ACTOR}clip_ratio_high", "algorithm.max_divergence", bounds["high"])
        if bounds["low"] != bounds["high"]:
            self._differs(f"{ACTOR}clip_ratio_low", "yeto's dppo has one bound, which is clip_ratio_high's")
        cap = self._take(f"{ACTOR}clip_ratio_c", 3)
        if cap != _DPPO_RATIO_CAP:
            self._differs(
                f"{ACTOR}clip_ratio_c", f"yeto's dppo caps the ratio at {_DPPO_RATIO_CAP}, and verl's at {cap}"
            )

    def _numbers(self, key: str) -> list[list[str]]:
        """verl writes `0.5_2,0.1` for a pair of bounds and a single one."""
        text = self._all[key].text.strip("'\"") if self._take(key) is not None else ""
        return [bounds.split("_") for bounds in text.split(",") if bounds]

    def _correction(self) -> None:
        self._carry(f"{CORRECTION}rollout_is", "algorithm.importance")
        threshold = f"{CORRECTION}rollout_is_threshold"
        for bounds in self._numbers(threshold)[:1] if self._settings["algorithm.importance"] != "none" else ():
            for ours, bound in zip(("cap", "floor"), reversed(bounds), strict=False):
                self._carry(threshold, f"algorithm.importance_{ours}", _number(bound))
        if self._settings["algorithm.importance"] != "none":
            self._carry(f"{CORRECTION}rollout_is_batch_normalize", "algorithm.normalize_importance")
        self._ignore(threshold, f"{CORRECTION}rollout_is_batch_normalize")

        statistics = self._take(f"{CORRECTION}rollout_rs")
        thresholds = [list(map(_number, bounds)) for bounds in self._numbers(f"{CORRECTION}rollout_rs_threshold")]
        if statistics:
            names = str(statistics).split(",")
            rules = dict(zip(names, thresholds * len(names) if len(thresholds) == 1 else thresholds, strict=False))
            self._carry(f"{CORRECTION}rollout_rs", "algorithm.rejection", rules)
            if len(rules) < len(names):
                self._differs(f"{CORRECTION}rollout_rs", "not each of these has a threshold. Set algorithm.rejection")

        loss = self._take(f"{CORRECTION}loss_type")
        if self._take(f"{CORRECTION}bypass_mode") is not True:
            return
        if loss == "reinforce":
            cause = "verl takes REINFORCE's loss. The job's clipped one equals that only with one mini-batch"
        else:
            cause = "verl clips the ratio to the sampler. The job weighs by that ratio, and clips the rest"
            self._settings["algorithm.importance"] = "token"
        self._differs(f"{CORRECTION}bypass_mode", cause)

    def _reward(self) -> None:
        for key in ("reward.reward_model.enable", "reward_model.enable"):
            if self._take(key) is True:
                raise UnknownMethod(self._all[key], "yeto serves no reward model. Call yours from a reward function")
        for key in self._matching("*custom_reward_function.path"):
            name = self._take(key.replace(".path", ".name"), "compute_score")
            if not self._all[key].is_known:
                self._settings.pop("reward", None)
            elif self._value(key) and "reward" in self._settings:
                self._carry(key, "reward", f"{_from_here(self._value(key))}:{name}")
        for key in self._matching("*overlong_buffer*.enable"):
            prefix = key.removesuffix("enable")
            if self._take(key) is True:
                self._carry(f"{prefix}len", "algorithm.overlong_buffer")
                self._carry(f"{prefix}penalty_factor", "algorithm.overlong_penalty")
            for doubtful in [
                each for each in self._waiting if each.startswith(prefix) and not self._all[each].is_known
            ]:
                self._differs(doubtful, "only running the script would tell its value")
        for key in self._matching("*.max_resp_len") if "algorithm.overlong_buffer" in self._settings else ():
            if self._take(key) != self._settings["rollout.max_new_tokens"]:
                self._differs(key, "the job's length penalty ends at rollout.max_new_tokens")

    def _batches(self) -> None:
        key = f"{ACTOR}ppo_mini_batch_size"
        size = self._take(key, 256)
        if self._matching("async_training.*") and _is_positive(size):
            self._asynchronous(size)
        prompts = int(self._settings["rollout.prompts_per_step"])
        if type(size) is int and size > 0 and prompts % size == 0:
            self._carry(key, "trainer.mini_batches", prompts // size)
        elif key in self._all or prompts > 256:
            self._differs(
                key, f"a mini-batch of {size} does not divide the {prompts} prompts of a step. The job has one"
            )

    def _asynchronous(self, mini_batch_size: int) -> None:
        """There, a step is so many mini-batches, and the staleness counts releases."""
        batches, every = (
            self._take(f"async_training.{key}", 1) for key in ("require_batches", "trigger_parameter_sync_step")
        )
        staleness = self._take("async_training.staleness_threshold", 0)
        if not (_is_positive(batches) and _is_positive(every) and (staleness == 0 or _is_positive(staleness))):
            self._differs(None, "The keys of async_training are no numbers, and were not carried over")
            return
        self._carry("async_training.require_batches", "rollout.prompts_per_step", batches * mini_batch_size)
        self._carry("async_training.trigger_parameter_sync_step", "release.every", every)
        self._carry("async_training.staleness_threshold", "rollout.staleness", staleness * every)
        self._settings.setdefault("rollout.max_age", max(4, math.ceil(every * (staleness + 2))))  # verl drops none
        prompts = self._take("rollout.total_rollout_steps")
        if _is_positive(prompts):
            self._carry("rollout.total_rollout_steps", "steps", prompts // (batches * mini_batch_size))

    def _sampling(self) -> None:
        quantization = self._take(f"{ROLLOUT}quantization")
        if quantization:
            self._carry(f"{ROLLOUT}quantization", "rollout.format")
        for key in self._matching(f"{ACTOR}*router_replay.mode"):
            self._settings["trainer.replay_routing"] = self._take(key) in ("R2", "R3")
            if self._value(key) == "R2":
                self._differs(key, "the job replays the sampler's experts, as R3 does, and not the trainer's")
        for side, ours in (("prompt", "rollout.max_prompt_tokens"), ("response", "rollout.max_new_tokens")):
            key = f"{ROLLOUT}{side}_length"
            if self._take(key, self._settings[ours]) != self._settings[ours]:
                self._differs(key, f"{ours} follows data.max_{side}_length")
        if self._value("data.filter_overlong_prompts") is True:  # none is left to cut
            self._ignore("data.truncation")

    def _schedule(self) -> None:
        if "steps" in self._settings:
            del self._settings["epochs"]
        for key in (f"{OPTIM}lr_warmup_steps_ratio", f"{OPTIM}warmup_steps_ratio"):
            ratio = self._take(key)
            if not _is_positive(ratio) or "optimizer.warmup_steps" in self._settings:
                continue
            if "steps" in self._settings:
                self._carry(key, "optimizer.warmup_steps", int(ratio * self._settings["steps"]))
            else:
                self._differs(key, "set optimizer.warmup_steps to that share of the steps, which a launch prints")
        if self._settings.get("optimizer.schedule", "constant") == "constant":
            self._ignore(*self._matching(f"{OPTIM}min_lr*"), f"{OPTIM}lr_decay_steps")

    def _lora(self) -> None:
        for prefix, alpha, targets in ((f"{MODEL}lora_", 16, f"{MODEL}target_modules"), (f"{MODEL}lora.", 32, "")):
            if not _is_positive(self._take(f"{prefix}rank")):
                self._ignore(f"{prefix}alpha", targets)
                continue
            self._carry(f"{prefix}rank", "lora.rank")
            self._carry(f"{prefix}alpha", "lora.alpha", self._value(f"{prefix}alpha", alpha))
            if self._take(targets, "all-linear") != "all-linear":
                self._carry(targets, "lora.targets")
        if "visual" in str(self._value(f"{MODEL}exclude_modules")):  # no adapter goes on a vision tower
            self._ignore(f"{MODEL}exclude_modules")
        model = str(self._settings.get("model"))
        sees = "data.image_key" in self._all or re.search(r"(?i)\bVL\b|vision|llava|omni", model)
        if self._take(f"{ACTOR}freeze_vision_tower") is not True and sees and "lora.rank" not in self._settings:
            self._settings["trainer.freeze_vision"] = False

    def _layout(self) -> None:
        choices = [self._take(key) for key in (f"{ACTOR}strategy", "model_engine", "engine")]
        if "megatron" in choices or "megatron" in self._script.config_name:
            self._settings["trainer.backend"] = "megatron"
        for pattern, ours in keys.LAYOUT.items():
            for theirs in self._matching(ACTOR[:-1] + pattern):
                if _is_positive(self._value(theirs)) and self._value(theirs) > 1:
                    self._carry(theirs, ours)
        if True in (self._value(f"{ACTOR}use_dynamic_bsz"), self._value("data.use_dynamic_bsz", self._is_sft)):
            for theirs in (f"{ACTOR}ppo_max_token_len_per_gpu", "data.max_token_len_per_gpu"):
                self._carry(theirs, "trainer.micro_batch_tokens")
        for theirs in self._matching(f"{ACTOR}*.reduce_dtype"):
            if self._value(theirs) in ("bf16", "bfloat16"):
                self._carry(theirs, "trainer.reduce_dtype", "bf16")

    def _sort_the_rest(self) -> None:
        if self._value("trainer.resume_mode") != "resume_path":
            self._ignore("trainer.resume_from_path")
        carried = (*keys.SAME_MEANING, *keys.OFF_UNLESS_POSITIVE)
        for key, override in list(self._waiting.items()):
            usual = [
                value for pattern, values in keys.ALREADY_SO.items() if fnmatchcase(key, pattern) for value in values
            ]
            cause = next((cause for pattern, cause in keys.CAUSES.items() if fnmatchcase(key, pattern)), None)
            is_harmless = not cause and key not in carried and any(fnmatchcase(key, each) for each in keys.HARMLESS)
            if is_harmless or (override.is_known and override.value in (None, *usual)):
                self._ignore(key)
            elif override.is_known:
                self._differs(key, cause or "yeto has no such setting")
            else:
                self._differs(key, "only running the script would tell its value")

    def _settle_conflicts(self) -> None:
        """Take out what a launch would refuse. One key's removal may leave another unused."""
        while True:
            job = Job.model_validate(nested({"model": "any", **self._settings}))
            conflicts = {key: cause for key, cause in job_conflicts(job).items() if key in self._settings}
            if not conflicts:
                return
            ours, cause = next(iter(conflicts.items()))
            source = self._sources.get(ours)
            value = self._settings.pop(ours)
            if ours in unused_keys(job) or ours == "validation.answers_per_prompt":  # nor does it act in verl
                self._result.harmless += [source.key] if source else []
            else:
                reason = f"{ours} has yeto's default, since a launch refuses {value}: {cause.rstrip('.')}"
                self._result.differences.append((source, reason))


def _number(text: str) -> float | str:
    return float(text) if re.fullmatch(r"[0-9]{0,9}\.?[0-9]{1,18}([eE]-?[0-9]{1,2})?", text) else text


def job_from_verl(script: Script) -> ConvertedScript:
    """Raises UnknownMethod."""
    return _Converter(script).convert()
