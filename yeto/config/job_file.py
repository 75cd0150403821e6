"""Reads a job file: applies overrides, refuses keys that conflict, and makes its paths absolute."""

import glob
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from yeto.config.document import Document, load_mapping, parse_yaml, plain_key
from yeto.config.job import Job
from yeto.config.schema import beside, plain_keys, validate
from yeto.errors import BadInput, quoted


def _conflicts(job: Job) -> dict[str, str]:
    rollout = job.rollout
    validation = job.validation
    found = {f"algorithm.{key}": message for key, message in job.algorithm.conflicts().items()}
    if rollout.prompts_per_step % job.trainer.mini_batches:
        found["trainer.mini_batches"] = f"must divide rollout.prompts_per_step, {rollout.prompts_per_step}."
    if job.release.every - 1 > rollout.max_age:
        found["release.every"] = (
            f"would make samples older than rollout.max_age. Raise that to {job.release.every - 1}."
        )
    if job.algorithm.overlong_buffer > rollout.max_new_tokens:
        found["algorithm.overlong_buffer"] = f"must be at most rollout.max_new_tokens, {rollout.max_new_tokens}."
    if validation.model_fields_set and not validation.data and not validation.hold_out:
        found["validation"] = "has no rows. Give validation.data or validation.hold_out."
    if validation.data and validation.hold_out:
        found["validation.hold_out"] = "and validation.data exclude each other. Remove one."
    if not validation.temperature and validation.answers_per_prompt > 1:
        found["validation.answers_per_prompt"] = "would all be alike at temperature 0. Raise validation.temperature."
    if job.epochs and "steps" in job.model_fields_set:
        found["epochs"] = "and `steps` exclude each other. Remove one, as with --set steps=null."
    if len({tool.rpartition(":")[2] for tool in job.tools.functions}) < len(job.tools.functions):
        found["tools.functions"] = "has two functions of one name. Rename one."
    if job.checkpoint.store and "://" in job.checkpoint.store.removeprefix("file://"):
        found["checkpoint.store"] = "must be a folder. Leave it out to use the run's own store."
    return found


def load_job(path: Path, overrides: Sequence[str] = ()) -> Job:
    """The job with `KEY=VALUE` overrides applied and its paths absolute. An override's path starts from here."""
    document = load_mapping(path)
    for override in overrides:
        _apply(document, override)
    job, faulty = validate(Job, document.root, document)
    for key, message in _conflicts(job).items() if job and not faulty else ():
        document.fault(tuple(key.split(".")), message)
    document.refuse_if_faulty()
    assert job is not None

    def located(value: str, *place: str) -> str:
        typed_here = any(place[: len(key)] == key for key in document.overridden)
        here = beside(Path.cwd() / "_", value)
        there = beside(path, value)
        return str(here if typed_here and (_exists(here) or not _exists(there)) else there)

    def function(value: str, *place: str) -> str:
        file, colon, name = value.rpartition(":")
        return f"{located(file, *place)}:{name}" if colon else value

    def files(value: str | tuple[str, ...], *place: str) -> str | tuple[str, ...]:
        return located(value, *place) if isinstance(value, str) else tuple(located(name, *place) for name in value)

    folder = located(job.model, "model")
    is_folder = Path(folder).exists() or job.model.startswith(("/", ".", "~"))
    release = {
        key: located(value, "release", key) for key in ("template", "awq") if (value := getattr(job.release, key))
    }
    mount = job.checkpoint.store and located(job.checkpoint.store.removeprefix("file://"), "checkpoint", "store")
    held_out = job.validation.data and files(job.validation.data, "validation", "data")
    tools = tuple(function(tool, "tools", "functions") for tool in job.tools.functions)
    return job.model_copy(
        update={
            "model": folder if is_folder else job.model,
            "data": files(job.data, "data"),
            "reward": function(job.reward, "reward")
            if isinstance(job.reward, str)
            else {source: function(name, "reward") for source, name in job.reward.items()},
            "release": job.release.model_copy(update=release),
            "checkpoint": job.checkpoint.model_copy(update={"store": mount}),
            "validation": job.validation.model_copy(update={"data": held_out}),
            "tools": job.tools.model_copy(update={"functions": tools}),
        }
    )


def _exists(path: Path) -> bool:
    return path.exists() or bool(glob.glob(str(path)))


def _apply(document: Document, override: str) -> None:
    dotted, equals, text = override.partition("=")
    place = tuple(plain_key(part) for part in dotted.split("."))
    if not equals or not all(place):
        raise BadInput(f"--set {quoted(override)}: write KEY=VALUE, such as optimizer.lr=1e-6.")
    section: dict[str, Any] = plain_keys(document.root)
    document.root = section
    for part in place[:-1]:
        inner = section.get(part)
        section[part] = plain_keys(inner) if isinstance(inner, dict) else {}
        section = section[part]
    # Anything else stays as typed, since a path may hold `#` or `: `.
    is_yaml = text.startswith(("[", "{", '"', "'")) or text == "null"
    section[place[-1]] = parse_yaml(text, f"--set {dotted}").root if is_yaml else text
    document.overridden.add(place)
