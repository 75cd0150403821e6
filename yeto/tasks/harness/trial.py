"""Starts a harness before any card is used, and lets it run as far as its first request."""

import asyncio
import os
from collections.abc import Mapping
from pathlib import Path

from yeto.config.files.text import script_fault
from yeto.config.job import Job
from yeto.config.sections.harness import HarnessConfig
from yeto.exchange.prompts import Row
from yeto.tasks.environments.observation import Observation
from yeto.tasks.gateway.protocol import ChatRequest
from yeto.tasks.gateway.server import Draft
from yeto.tasks.harness.files import COMMAND, named_files
from yeto.tasks.harness.runner import Harness
from yeto.tasks.workers.process import LOAD_S, CallFailed


def hint_for(config: HarnessConfig, failure: CallFailed) -> str:
    if config.function:
        return "" if failure.place else "It is called by keyword, with row, base_url and api_key."
    found = ", ".join(named_files(config, Path(config.folder))) or "none"
    return f"It starts in an empty folder, with OPENAI_BASE_URL set. Files that it names beside the job: {found}."


def _require_startable(config: HarnessConfig) -> None:
    """The system would report each of these as a missing file."""
    folder = Path(config.folder)
    if not folder.is_dir():
        raise CallFailed(f"there is no folder {folder}. Correct harness.folder")
    program = named_files(config, folder).get(config.command[0])
    if not program:
        return
    if not os.access(program, os.X_OK):
        raise CallFailed(f"{program} is not executable. Run `chmod +x` on it")
    fault = script_fault(program)
    if fault:
        raise CallFailed(f"{program} {fault}")


class _Listener:
    """A policy that notes the first request, and never answers it."""

    def __init__(self) -> None:
        self.request: ChatRequest | None = None
        self.was_asked: asyncio.Future[None] = asyncio.Future()

    async def answer(self, request: ChatRequest) -> Draft:
        if not self.was_asked.done():
            self.request = request
            self.was_asked.set_result(None)
        return await asyncio.Future[Draft]()

    async def count(self, request: ChatRequest) -> int:
        return 1


async def try_harness(job: Job, places: Mapping[str, str], row: Row, env: Mapping[str, str] | None) -> Observation:
    """Returns how its episode begins, or nothing if its start takes long. Raises CallFailed or SandboxFault."""
    assert job.harness
    if job.harness.command and COMMAND not in places:  # a node has copies of what the launcher has tried
        _require_startable(job.harness)
    in_a_hurry = job.harness.model_copy(update={"timeout_s": min(job.harness.timeout_s, LOAD_S)})
    harness = Harness(job.model_copy(update={"harness": in_a_hurry}), places, quiet=True, env=env)
    listener = _Listener()
    try:
        ending = await harness.play(row, [], listener, listener.was_asked)
    finally:
        await harness.close()
    if listener.request:
        messages = [message for message in listener.request.messages if "images" not in message]
        return Observation(messages=messages, tools=listener.request.tools)
    if ending.was_stopped and job.harness.timeout_s > LOAD_S:
        return Observation()
    if ending.was_stopped:
        raise CallFailed(f"it asked the gateway for no turn within harness.timeout_s, {job.harness.timeout_s:g} s")
    raise CallFailed(**ending.failure or {"error": "it ended without asking the gateway for a turn"})
