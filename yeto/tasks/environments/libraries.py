"""The rows that a library's environment brings, and the packages that it needs."""

import asyncio
import importlib.metadata
import importlib.util
import os
from typing import Any

from yeto.config.job import Job, library_of
from yeto.config.secret_options import secrets_in_options
from yeto.config.secrets import remember
from yeto.errors import BadInput
from yeto.tasks.environments.sessions import SAME_HASHES
from yeto.tasks.workers.pool import WorkerPool
from yeto.tasks.workers.process import CallFailed
from yeto.tasks.workers.variables import HUB_TOKENS

_ROW_MAKERS = {
    "reasoning_gym": "yeto.tasks.environments.gym:rows",
    "verifiers": "yeto.tasks.environments.verifiers_settings:rows",
}
_LOADING_S = 3600
"""A taskset may download its data."""


def require_installed(environment: str) -> str:
    """Returns the requirement for the nodes: this machine's version, since another may make other tasks."""
    library = library_of(environment)
    assert library
    package = library.replace("_", "-")
    if not environment.partition(":")[2].strip():
        raise BadInput(f"The environment {environment!r} has no name. Write {library}:NAME.")
    if not importlib.util.find_spec(library):
        raise BadInput(
            f"The environment {environment} needs {package}, which is not installed. Install yeto's extra `{package}`."
        )
    return f"{package}=={importlib.metadata.version(package)}"


def library_rows(job: Job, source: str) -> list[dict[str, Any]]:
    environment = job.environment_for(source)
    assert environment
    arguments = {"name": environment, "options": job.environment_options_for(source), "system": job.prompts.system}

    remember(secrets_in_options(job.environment_options))
    # No model has a say here, and the tasks may be a private dataset of the hub's.
    env = SAME_HASHES | {name: os.environ[name] for name in HUB_TOKENS if name in os.environ}

    async def load() -> list[dict[str, Any]]:
        pool = WorkerPool(
            _LOADING_S, "the limit for loading tasks", quiet=True, memory_gib=0, env=env, reply_bytes=2 << 30
        )
        try:
            rows: list[dict[str, Any]] = await pool.call("call", _ROW_MAKERS[str(library_of(environment))], arguments)
        finally:
            await pool.close()
        return rows

    try:
        return asyncio.run(load())
    except CallFailed as failure:
        raise BadInput(
            f"The environment {environment} gives no tasks: {failure}\nCheck its name, and `environment_options`."
        ) from None
