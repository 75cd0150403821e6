"""A row, and the results of tool calls, as the engine's tokens."""

from typing import Any

from yeto.config.job import Job
from yeto.sampler.client import EngineClient
from yeto.tasks.tools import ToolRunner, as_responses, instructions

Messages = list[dict[str, Any]]
_EXCHANGE: Messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


class Prompter:
    def __init__(self, job: Job, tool_runner: ToolRunner) -> None:
        self.options = job.prompts.template_options
        self.tool_runner = tool_runner
        self._schemas: list[dict[str, Any]] = []
        self._template_knows_tools: bool | None = None

    async def prepare(self) -> None:
        self._schemas = [await self.tool_runner.schema(name) for name in self.tool_runner.settings.functions]

    async def _offer_tools(self, engine: EngineClient, messages: Messages) -> tuple[Messages, dict[str, Any]]:
        """The messages, and what else the request needs, so that the model learns of the tools."""
        if not self._schemas:
            return messages, {}
        if self._template_knows_tools is None:
            offered = await engine.tokenize(_EXCHANGE[:1], self.options, tools=self._schemas)
            self._template_knows_tools = offered != await engine.tokenize(_EXCHANGE[:1], self.options)
        if self._template_knows_tools:
            return messages, {"tools": self._schemas}
        system = [messages[0]["content"]] if messages[0]["role"] == "system" else []
        first = {"role": "system", "content": "\n\n".join([*system, instructions(self._schemas)])}
        return [first, *messages[len(system) :]], {}

    async def prompt(self, engine: EngineClient, messages: Messages) -> list[int]:
        messages, tools = await self._offer_tools(engine, messages)
        return await engine.tokenize(messages, self.options, **tools)

    async def chat(self, engine: EngineClient, messages: Messages) -> dict[str, Any]:
        """The same prompt for the chat route. `tool_choice` keeps the engine from parsing the calls itself."""
        messages, tools = await self._offer_tools(engine, messages)
        options = {"chat_template_kwargs": self.options or None}
        return {"messages": messages, **options, **tools} | ({"tool_choice": "none"} if tools else {})

    async def tool_turn(self, engine: EngineClient, outputs: list[str], last_token: int) -> list[int]:
        """What follows an answer that ended in `last_token`. It is cut from a made-up chat, so the real one stays."""
        results = [{"role": "tool", "content": output} for output in outputs]
        turn = results if self._template_knows_tools else [{"role": "user", "content": as_responses(outputs)}]
        before = await engine.tokenize(_EXCHANGE, self.options, add_generation_prompt=False)
        whole = await engine.tokenize([*_EXCHANGE, *turn], self.options)
        ends = [at for at, token in enumerate(whole) if token == last_token]
        count = before.count(last_token)
        if 0 < count <= len(ends):  # cut after the token that ends the assistant's turn
            return whole[ends[count - 1] + 1 :]
        common = 0
        while common < min(len(before), len(whole)) and before[common] == whole[common]:
            common += 1
        return whole[common:]
