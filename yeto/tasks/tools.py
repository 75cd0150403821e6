"""Runs tool calls. Whatever goes wrong with one becomes text for the model."""

import asyncio
import re
from collections.abc import Mapping
from typing import Any

from yeto.config.job import Job
from yeto.exchange.prompts import Row
from yeto.tasks.chat.special_tokens import USUAL_MARKERS, defused
from yeto.tasks.chat.tool_parsers.forms import MALFORMED, Call, JsonForm
from yeto.tasks.chat.tool_parsers.values import typed_arguments
from yeto.tasks.workers.pool import CallFailed, WorkerPool

NOT_A_CALL = 'Error: a call must be JSON with a "name" and an object of "arguments", or be in the form shown.'


def shortened(text: str, limit: int, markers: re.Pattern[str] = USUAL_MARKERS) -> str:
    # A result must not be able to end its own turn, or to forge another's or an image.
    text = defused(text.encode(errors="replace").decode(), markers)
    half = (limit - 5) // 2
    return text if len(text) <= limit else f"{text[:half]} ... {text[-half:]}"


class ToolRunner:
    def __init__(
        self, job: Job, places: Mapping[str, str], *, quiet: bool = False, env: Mapping[str, str] | None = None
    ) -> None:
        self.settings = job.tools
        self._places = places
        self.pool = WorkerPool(
            job.tools.timeout_s,
            "tools.timeout_s",
            job.rollout.reward_workers,
            quiet=quiet,
            memory_gib=job.rollout.reward_memory_gib,
            env=env,
            enters_folder=bool(job.files),
        )
        self._by_name = {function.rpartition(":")[2]: function for function in job.tools.functions}
        self._schemas: dict[str, dict[str, Any]] = {}

    async def schema(self, function: str) -> dict[str, Any]:
        described = await self.pool.call("describe", self._places.get(function, function), {})
        name = function.rpartition(":")[2]
        self._schemas[name] = {"type": "function", "function": {"name": name, **described}}
        return self._schemas[name]

    def offers(self, name: str | None) -> bool:
        return name in self._by_name

    async def answer(self, calls: list[str]) -> list[str]:
        """Each call is the JSON of the hermes format."""
        return await self.run([(JsonForm("").parse(text) or [MALFORMED])[0] for text in calls])

    async def run(
        self, calls: list[Call], row: Row | None = None, markers: re.Pattern[str] = USUAL_MARKERS
    ) -> list[str]:
        most = self.settings.max_calls
        outputs = [*await asyncio.gather(*(self._run(call, row) for call in calls[:most]))]
        if len(calls) > most:
            outputs.append(f"Error: at most {most} calls are made at a time.")
        return [shortened(output, self.settings.max_output_characters, markers) for output in outputs]

    async def _run(self, call: Call, row: Row | None) -> str:
        if call.name is None:
            return NOT_A_CALL
        if call.name not in self._by_name:
            return f"Error: there is no tool {call.name!r}. The tools are: {', '.join(self._by_name)}."
        function = self._by_name[call.name]
        request = {"arguments": typed_arguments(call, self._schemas.get(call.name, {})), "row": row and row.columns()}
        try:
            return str(await self.pool.call("use_with_row", self._places.get(function, function), request))
        except CallFailed as failure:
            return f"Error: {failure.error}"
        except (RecursionError, TypeError):
            return "Error: the arguments are nested too deeply, or are no values of JSON."
