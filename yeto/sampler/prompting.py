"""A row, and the results of tool calls, as the engine's tokens."""

import asyncio
import contextlib
import re
from pathlib import Path
from typing import Any

from yeto.config.job import Job
from yeto.sampler.client import EngineClient, RequestRefused
from yeto.tasks.messages import assistant_calling
from yeto.tasks.special_tokens import markers_of
from yeto.tasks.tool_parsers.forms import Call, CallForm, HermesForm
from yeto.tasks.tool_parsers.learning import PROBE_TOOLS, PROBES, learn_form
from yeto.tasks.tools import ToolRunner, after_reasoning, as_responses, instructions

Messages = list[dict[str, Any]]
Schemas = list[dict[str, Any]]
_EXCHANGE: Messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


class Prompter:
    def __init__(self, job: Job, tool_runner: ToolRunner) -> None:
        self.options = job.prompts.template_options
        self.tool_runner = tool_runner
        self._schemas: list[dict[str, Any]] = []
        self._template_knows_tools: bool | None = None
        self._template_has_system = True
        self._form: CallForm | None = None
        self._opens_reasoning: bool | None = None
        self._markers: re.Pattern[str] | None = None
        self._learning = asyncio.Lock()

    async def prepare(self) -> None:
        self._schemas = [await self.tool_runner.schema(name) for name in self.tool_runner.settings.functions]

    async def _rendered(self, engine: EngineClient, messages: Messages, **more: Any) -> str | None:
        try:
            return await engine.detokenize(await engine.tokenize(messages, self.options, **more))
        except RequestRefused:
            return None

    async def _learn_template(self, engine: EngineClient) -> None:
        offered = await engine.tokenize(_EXCHANGE[:1], self.options, tools=self._schemas or PROBE_TOOLS)
        knows_tools = offered != await engine.tokenize(_EXCHANGE[:1], self.options)
        if not knows_tools:
            try:
                system = {"role": "system", "content": "c"}
                self._template_has_system = offered != await engine.tokenize([system, _EXCHANGE[0]], self.options)
            except RequestRefused:
                self._template_has_system = False
        self._template_knows_tools = knows_tools

    @property
    def schemas(self) -> Schemas:
        """Of the job's tools."""
        return self._schemas

    async def knows_tools(self, engine: EngineClient) -> bool:
        async with self._learning:
            if self._template_knows_tools is None:
                await self._learn_template(engine)
        return bool(self._template_knows_tools)

    async def call_form(self, engine: EngineClient) -> CallForm:
        async with self._learning:
            if self._form is None and self._template_knows_tools:
                how = {"tools": PROBE_TOOLS, "add_generation_prompt": False}
                rendered = {name: await self._rendered(engine, chat, **how) for name, chat in PROBES.items()}
                self._form = learn_form(rendered)
        return self._form or HermesForm()

    async def opens_reasoning(self, engine: EngineClient) -> bool:
        """Whether the template itself begins the model's reasoning, at the end of a prompt."""
        if self._opens_reasoning is None:
            self._opens_reasoning = (await self._rendered(engine, _EXCHANGE[:1]) or "").rstrip().endswith("<think>")
        return self._opens_reasoning

    async def markers(self, release: Path) -> re.Pattern[str]:
        """What a tool's result must not spell. Every release has the same tokenizer."""
        self._markers = self._markers or await asyncio.to_thread(markers_of, release)
        return self._markers

    async def calls_in(self, engine: EngineClient, tokens: list[int]) -> list[Call]:
        """Those of one turn. It is decoded afresh, since a completion's text lacks the special tokens."""
        begins_inside = await self.opens_reasoning(engine)
        form = await self.call_form(engine)
        return form.parse(after_reasoning(await engine.detokenize(tokens), begins_inside=begins_inside))

    async def _offer_tools(
        self, engine: EngineClient, messages: Messages, schemas: Schemas
    ) -> tuple[Messages, dict[str, Any]]:
        """The messages, and what else the request needs, so that the model learns of the tools."""
        if not schemas:
            return messages, {}
        if await self.knows_tools(engine):
            return messages, {"tools": schemas}
        first, *rest = messages
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{instructions(schemas)}"}, *rest], {}
        if self._template_has_system:
            return [{"role": "system", "content": instructions(schemas)}, *messages], {}
        return [first | {"content": f"{instructions(schemas)}\n\n{first['content']}"}, *rest], {}

    async def prompt(self, engine: EngineClient, messages: Messages, more_tools: Schemas | None = None) -> list[int]:
        """`more_tools` are offered beside the job's."""
        messages, tools = await self._offer_tools(engine, messages, self._schemas + (more_tools or []))
        return await engine.tokenize(messages, self.options, **tools)

    async def chat(self, engine: EngineClient, messages: Messages, more_tools: Schemas | None = None) -> dict[str, Any]:
        """The same prompt for the chat route. `tool_choice` keeps the engine from parsing the calls itself."""
        messages, tools = await self._offer_tools(engine, messages, self._schemas + (more_tools or []))
        options = {"chat_template_kwargs": self.options or None}
        return {"messages": messages, **options, **tools} | ({"tool_choice": "none"} if tools else {})

    async def closing(self, engine: EngineClient, end_tokens: list[int]) -> list[int]:
        """The token with which the template ends the model's turn. Some templates, such as GLM's, have none."""
        asked = await engine.tokenize(_EXCHANGE[:1], self.options)
        answered = await engine.tokenize(_EXCHANGE, self.options, add_generation_prompt=False)
        earlier_ends = sum(token in end_tokens for token in asked)
        return [token for token in answered if token in end_tokens][earlier_ends : earlier_ends + 1]

    async def tool_turn(
        self, engine: EngineClient, outputs: list[str], last_token: int, names: list[str] | None = None
    ) -> list[int]:
        """What follows an answer that ended in `last_token`. It is cut from a made-up chat, so the real one stays.

        `names` are those of the tools that were called.
        """
        if not self._template_knows_tools:
            turn = [{"role": "user", "content": as_responses(outputs)}]
            return await self._tokens_after(engine, _EXCHANGE, turn, last_token)
        results = [{"role": "tool", "content": output} for output in outputs]
        # Some templates write a result only after its call, or with its tool's name.
        padded_names = [*(names or ()), *["tool"] * len(outputs)][: len(outputs)]
        calling = assistant_calling([(name, {}) for name in padded_names])
        named = [
            result | {"name": call["function"]["name"], "tool_call_id": call["id"]}
            for result, call in zip(results, calling["tool_calls"], strict=True)
        ]
        with contextlib.suppress(RequestRefused):
            return await self._tokens_after(engine, [_EXCHANGE[0], calling], named, last_token)
        return await self._tokens_after(engine, _EXCHANGE, results, last_token)

    async def _tokens_after(self, engine: EngineClient, chat: Messages, turn: Messages, last_token: int) -> list[int]:
        before = await engine.tokenize(chat, self.options, add_generation_prompt=False)
        whole = await engine.tokenize([*chat, *turn], self.options)
        ends = [at for at, token in enumerate(whole) if token == last_token]
        count = before.count(last_token)
        if 0 < count <= len(ends):  # cut after the token that ends the assistant's turn
            return whole[ends[count - 1] + 1 :]
        if ends and not count:  # the model has written the token that opens the results, as GLM does
            return whole[ends[0] + 1 :]
        common = 0
        while common < min(len(before), len(whole)) and before[common] == whole[common]:
            common += 1
        return whole[common:]
