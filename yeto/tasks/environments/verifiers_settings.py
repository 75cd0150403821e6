"""`verifiers:NAME` with its hosted defaults turned off: no rented sandbox, no hosted judge, and nothing installed."""

import copy
import functools
import hashlib
import itertools
import json
import os
import sys
from collections.abc import Iterator
from typing import Any

from yeto.tasks.environments import LIBRARY_ROWS

_HOSTED_RUNTIMES = ("prime", "modal", "e2b")
_HOSTED_INFERENCE = "pinference.ai"
_NO_INFERENCE = "yeto-no-hosted-inference:"
"""No client can connect to it, and its name shows in the error."""


async def _use_this_python(runtime: Any, script: str | bytes, env: object = None, **_: object) -> list[str]:
    """Run a script with this Python. verifiers would install uv and packages, which the job's `packages` bring."""
    data = script.encode() if isinstance(script, str) else script
    path = f"{runtime.workdir}/.{hashlib.sha256(data).hexdigest()[:16]}.py"
    await runtime.write(path, data)
    return [sys.executable, path]


@functools.cache
def _loaders() -> Any:
    os.environ.setdefault("PRIME_INFERENCE_URL", _NO_INFERENCE)  # a judge's default is fixed as its module is imported
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from verifiers.v1.runtimes.subprocess import SubprocessRuntime
    from verifiers.v1.utils import loaders

    SubprocessRuntime.prepare_uv_script = _use_this_python
    return loaders


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(inner, f"{path}.{key}" if path else str(key))
    else:
        yield path, value


def _refuse_hosted_services(config: Any, options: dict[str, Any]) -> None:
    chosen = {value for _, value in _leaves(options)}
    for path, value in _leaves(config.model_dump(mode="json")):
        is_runtime = path.endswith("runtime.type") and value in _HOSTED_RUNTIMES
        is_inference = path.endswith("base_url") and (value == _NO_INFERENCE or _HOSTED_INFERENCE in str(value))
        if (is_runtime or is_inference) and value not in chosen:
            raise ValueError(f"by default it would use a hosted service. Set environment_options.{path}")


def _settle_role(name: str, role: Any, given: dict[str, Any], harness: str, max_turns: int) -> None:
    """Add to the user's settings for one role those that keep it on this node."""
    loaders = _loaders()
    given.setdefault("max_turns", max_turns)
    if "runtime" in given or role.runtime.type not in _HOSTED_RUNTIMES:
        return
    given["runtime"] = {"type": "subprocess"}
    if "harness" in given:
        return
    if role.harness is None and harness == "bash":  # the fallback, which the environment's author did not choose
        given["harness"] = {"id": "null"}
    elif loaders.harness_class(harness).EXECUTES_CODE:
        raise ValueError(
            f"its harness {harness!r} would run the model's commands on the node. Choose where, as with "
            f"environment_options.{name}.runtime.type: docker"
        )


def load_environment(name: str, options: dict[str, Any], max_turns: int) -> Any:
    loaders = _loaders()
    settings = copy.deepcopy({key: value for key, value in options.items() if key != "size"})
    settings["taskset"] = {**settings.get("taskset", {}), "id": name.partition(":")[2].strip()}
    defaults = loaders.resolve_env_config(copy.deepcopy(settings))
    for role, harness in defaults.agent_harnesses().items():
        _settle_role(role, getattr(defaults, role), settings.setdefault(role, {}), harness.id, max_turns)
    config = loaders.resolve_env_config(settings)
    _refuse_hosted_services(config, options)
    return loaders.load_environment(config)


def rows(name: str, options: dict[str, Any]) -> list[dict[str, Any]]:
    """The taskset's rows. Each holds its task whole, so that no node loads the taskset's data."""
    taskset = load_environment(name, options, max_turns=1).taskset
    size = options.get("size", None if taskset.bounded else LIBRARY_ROWS)
    return [
        {"prompt": task.data.prompt_text or None, "verifiers_task": json.loads(task.data.model_dump_json())}
        for task in itertools.islice(taskset, size)
    ]


def task_of(environment: Any, row: dict[str, Any]) -> Any:
    """The row's task. A row of the user's own gives the task's fields by their names."""
    task_class = type(environment.taskset).task_type()
    data_class = task_class.data_type()
    fields = row.get("verifiers_task") or {key: row[key] for key in data_class.model_fields if row.get(key) is not None}
    return task_class(data_class.model_validate(fields), environment.taskset.config.task)
