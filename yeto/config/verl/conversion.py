"""A job that computes what a script's overrides ask of verl, and all that still differs."""

from fnmatch import fnmatchcase

from yeto.config.job import Job
from yeto.config.job_file import job_conflicts
from yeto.config.unused_keys import unused_keys
from yeto.config.verl import keys
from yeto.config.verl.algorithm import carry_algorithm, carry_correction, carry_reward
from yeto.config.verl.draft import ConvertedScript, Draft, UnknownMethod, from_here, is_positive, nested
from yeto.config.verl.keys import MODEL
from yeto.config.verl.script import Script
from yeto.config.verl.training import carry_batches, carry_layout, carry_lora, carry_sampling, carry_schedule


def job_from_verl(script: Script) -> ConvertedScript:
    """Carry each of the script's overrides over to a job, or say why not. Raises UnknownMethod."""
    draft = Draft(script)
    if "generation" in script.program or script.program.endswith("main_eval"):
        raise UnknownMethod(None, f"{script.program} trains nothing. To score a model, use `yeto rl eval`")
    if draft.matching("async_training.*"):  # it is 0 there, and a step is a number of mini-batches
        draft.ignore("data.train_batch_size")
        draft.overrides.pop("data.train_batch_size", None)
    _carry_tables(draft)
    _carry_files(draft)
    if draft.runs_sft:
        _carry_sft_length(draft)
    else:
        carry_algorithm(draft)
        carry_correction(draft)
        carry_reward(draft)
        carry_batches(draft)
        carry_sampling(draft)
    carry_schedule(draft)
    carry_lora(draft)
    carry_layout(draft)
    _sort_the_rest(draft)
    _settle_conflicts(draft)
    return draft.result


def _carry_tables(draft: Draft) -> None:
    for theirs, ours in keys.SAME_MEANING.items():
        draft.carry(theirs, ours)
    for theirs, ours in keys.OFF_UNLESS_POSITIVE.items():
        if is_positive(draft.take(theirs)):
            draft.carry(theirs, ours)
    for prefix, ours in keys.OPTION_PREFIXES.items():
        for theirs in draft.matching(f"{prefix}*"):
            draft.carry(theirs, ours + theirs.removeprefix(prefix))


def _carry_files(draft: Draft) -> None:
    paths = {"data.train_files": "data", "data.val_files": "validation.data"}
    if str(draft.settings.get("model")).startswith("."):
        paths[f"{MODEL}path"] = "model"
    for theirs, ours in paths.items():
        written = draft.value(theirs)
        draft.carry(theirs, ours, from_here(written))
        if draft.script.changes_folder and from_here(written) != written:
            draft.differs(theirs, f"the script changes its folder, so check the path in `{ours}`")
    has_rows = "validation.data" in draft.settings or "data.val_files" in draft.waiting
    if has_rows and draft.settings.get("validation.data", 0) == draft.settings.get("data"):
        draft.differs("data.val_files", "those are the training rows. Set validation.hold_out, or name other rows")
        has_rows = False
    for ours in [key for key in draft.settings if key.startswith("validation.") and not has_rows]:
        del draft.settings[ours]
        if ours == "validation.every":
            draft.differs("trainer.test_freq", "the job has no validation.data")


def _carry_sft_length(draft: Draft) -> None:
    length = draft.take("data.max_length", 1024)
    if is_positive(length):  # a row may have the sum of the two
        draft.carry("data.max_length", "rollout.max_prompt_tokens", length // 2)
        draft.carry("data.max_length", "rollout.max_new_tokens", length - length // 2)
    if "fsdp_sft" in draft.script.program:
        draft.differs(None, "This older SFT trainer has other defaults. Check `optimizer` and `epochs`")


def _sort_the_rest(draft: Draft) -> None:
    if draft.value("trainer.resume_mode") != "resume_path":
        draft.ignore("trainer.resume_from_path")
    carried = (*keys.SAME_MEANING, *keys.OFF_UNLESS_POSITIVE)
    for key, override in list(draft.waiting.items()):
        usual = [value for pattern, values in keys.ALREADY_SO.items() if fnmatchcase(key, pattern) for value in values]
        cause = next((cause for pattern, cause in keys.CAUSES.items() if fnmatchcase(key, pattern)), None)
        is_harmless = not cause and key not in carried and any(fnmatchcase(key, each) for each in keys.HARMLESS)
        if is_harmless or (override.is_known and override.value in (None, *usual)):
            draft.ignore(key)
        elif override.is_known:
            draft.differs(key, cause or "yeto has no such setting")
        else:
            draft.differs(key, "only running the script would tell its value")


def _settle_conflicts(draft: Draft) -> None:
    """Take out what a launch would refuse. One key's removal may leave another unused."""
    while True:
        job = Job.model_validate(nested({"model": "any", **draft.settings}))
        conflicts = {key: cause for key, cause in job_conflicts(job).items() if key in draft.settings}
        if not conflicts:
            return
        ours, cause = next(iter(conflicts.items()))
        source = draft.sources.get(ours)
        value = draft.settings.pop(ours)
        if ours in unused_keys(job) or ours == "validation.answers_per_prompt":  # nor does it act in verl
            draft.result.harmless += [source.key] if source else []
        else:
            reason = f"{ours} has yeto's default, since a launch refuses {value}: {cause.rstrip('.')}"
            draft.result.differences.append((source, reason))
