"""The secrets among `environment_options`. The stored job has a mask for each, and the samplers get them apart."""

import copy
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from yeto.config.job import Job
from yeto.config.secrets import MASK, SHORTEST_SECRET, is_secret_name, secrets_in_url
from yeto.errors import BadInput

OPTIONS_VARIABLE = "YETO_SECRET_OPTIONS"
"""On a sampler node: each secret option's path and value, as JSON."""
_SURELY_SECRET = re.compile(r"API|ACCESS|AUTH|PASS|PRIVATE|CLIENT", re.IGNORECASE)
_PLAIN_TEXT = re.compile(r"[a-z_ ]{0,15}|<.*>|\d{1,7}")
_Path = tuple[str | int, ...]


def _leaves(value: Any, path: _Path = ()) -> Iterator[tuple[_Path, Any]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _leaves(inner, (*path, key))
    elif isinstance(value, list):
        for place, inner in enumerate(value):
            yield from _leaves(inner, (*path, place))
    else:
        yield path, value


def _name_of(path: _Path) -> str:
    return next(key for key in reversed(path) if isinstance(key, str))


def _has_secret_name(path: _Path, value: Any) -> bool:
    """Whether an option is a secret by its name. A column in `answer_key`, or a tag in `stop_token`, is not."""
    name = _name_of(path)
    if type(value) not in (str, int) or value == "" or not is_secret_name(name):
        return False
    return bool(_SURELY_SECRET.search(name)) or not _PLAIN_TEXT.fullmatch(str(value))


def _secret_leaves(options: Mapping[str, Any]) -> list[tuple[_Path, Any]]:
    leaves = _leaves(options)
    return [(path, value) for path, value in leaves if _has_secret_name(path, value) or secrets_in_url(str(value))]


def _with_values(job: Job, leaves: list[tuple[_Path, Any]]) -> Job:
    options = copy.deepcopy(job.environment_options)
    for path, value in leaves:
        holder: Any = options
        for key in path[:-1]:
            holder = holder[key]
        holder[path[-1]] = value
    return job.model_copy(update={"environment_options": options})


def without_secret_options(job: Job) -> Job:
    """The job as it is stored and shown."""
    return _with_values(job, [(path, MASK) for path, _ in _secret_leaves(job.environment_options)])


def option_variables(job: Job) -> dict[str, str]:
    """The variable that takes the job's secret options to a node, if it has any."""
    leaves = _secret_leaves(job.environment_options)
    return {OPTIONS_VARIABLE: json.dumps(leaves)} if leaves else {}


def with_secret_options(job: Job, variables: Mapping[str, str]) -> Job:
    """Undo `without_secret_options`, on a node that was given `option_variables`."""
    whole = _with_values(job, json.loads(variables.get(OPTIONS_VARIABLE, "[]")))
    for path, value in _leaves(whole.environment_options):
        if value == MASK:
            key = ".".join(map(str, ("environment_options", *path)))
            raise BadInput(f"{key} is a secret, which a run does not store. Give it with --set {key}=VALUE.")
    return whole


def option_secrets(variables: Mapping[str, str]) -> dict[str, str]:
    """The texts to mask for the options in `option_variables`, each with its name."""
    return _texts_to_mask(json.loads(variables.get(OPTIONS_VARIABLE, "[]")))


def secrets_in_options(options: Mapping[str, Any]) -> dict[str, str]:
    """The texts to mask for an environment's options, each with its name."""
    return _texts_to_mask(_secret_leaves(options))


def _texts_to_mask(leaves: list[tuple[_Path, Any]]) -> dict[str, str]:
    secrets: dict[str, str] = {}
    for path, value in leaves:
        text = str(value)
        # Of `Bearer KEY`, the key may also be printed alone.
        whole = [text, *text.split()[1:][-1:]] if _has_secret_name(path, value) else []
        secrets |= {part: _name_of(path) for part in [*whole, *secrets_in_url(text)] if len(part) >= SHORTEST_SECRET}
    return secrets
