"""Tool calls in the hermes format. Whatever goes wrong with one becomes text for the model."""

import asyncio
import json
import re
from collections.abc import Mapping
from typing import Any

from yeto.config.job import Job
from yeto.tasks.workers import CallFailed, WorkerPool

_OPEN = "<tool_call>"
_CLOSE = "</tool_call>"


def find_calls(text: str) -> list[str]:
    """What stands in each pair of tags. The last may lack its closing one."""
    return [piece.partition(_CLOSE)[0].strip() for piece in text.split(_OPEN)[1:]]


def instructions(schemas: list[dict[str, Any]]) -> str:
    """For a model whose chat template knows no tools."""
    listed = "\n".join(json.dumps(schema["function"], ensure_ascii=False) for schema in schemas)
    example = '{"name": NAME, "arguments": {...}}'
    return f"You may call these tools:\n<tools>\n{listed}\n</tools>\nTo call one, write {_OPEN}{example}{_CLOSE}"


def as_responses(outputs: list[str]) -> str:
    return "\n".join(f"<tool_response>\n{output}\n</tool_response>" for output in outputs)


def shortened(text: str, limit: int) -> str:
    # A result must not be able to end its own turn, or to forge another's or an image.
    text = re.sub(r"<(?=\||/?tool_(?:response|call)>|image>)", "< ", text.encode(errors="replace").decode())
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
        )
        self._by_name = {function.rpartition(":")[2]: function for function in job.tools.functions}

    async def schema(self, function: str) -> dict[str, Any]:
        described = await self.pool.call("describe", self._places.get(function, function), {})
        return {"type": "function", "function": {"name": function.rpartition(":")[2], **described}}

    async def answer(self, calls: list[str]) -> list[str]:
        most = self.settings.max_calls
        outputs = [*await asyncio.gather(*map(self._answer, calls[:most]))]
        if len(calls) > most:
            outputs.append(f"Error: at most {most} calls are made at a time.")
        return [shortened(output, self.settings.max_output_characters) for output in outputs]

    async def _answer(self, text: str) -> str:
        try:
            call = json.loads(text)
            name = call["name"]
            arguments = call.get("arguments", {})
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError, KeyError, TypeError):
            name = arguments = None
        if not isinstance(name, str) or not isinstance(arguments, dict):
            return 'Error: a call must be JSON with a "name" and an object of "arguments".'
        if name not in self._by_name:
            return f"Error: there is no tool {name!r}. The tools are: {', '.join(self._by_name)}."
        try:
            function = self._by_name[name]
            return str(await self.pool.call("use", self._places.get(function, function), arguments))
        except CallFailed as failure:
            return f"Error: {failure.error}"
        except RecursionError:
            return "Error: the arguments are nested too deeply."
