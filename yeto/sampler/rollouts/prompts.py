"""A row, and the results of tool calls, as the engine's tokens."""

import asyncio
import contextlib
import re
from pathlib import Path
from typing import Any

from yeto.config.job import Job
from yeto.serving.client import EngineClient, RequestRefused
from yeto.tasks.chat import chat_form
from yeto.tasks.chat.chat_form import ChatForm, as_responses, is_plain
from yeto.tasks.chat.messages import assistant_calling
from yeto.tasks.chat.special_tokens import ControlTokens, control_tokens, markers_of
from yeto.tasks.chat.tool_parsers.form_finder import PROBE_TOOLS, PROBES, learn_form
from yeto.tasks.chat.tool_parsers.forms import Call, CallForm, HermesForm
from yeto.tasks.tools import ToolRunner

Messages = list[dict[str, Any]]
Schemas = list[dict[str, Any]]
_EXCHANGE: Messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


class Prompter:
    def __init__(self, job: Job, tool_runner: ToolRunner) -> None:
        self.options = job.prompts.template_options
        self.tool_runner = tool_runner
        self._schemas: list[dict[str, Any]] = []
        self._chat_form: ChatForm | None = None
        self._call_form: CallForm | None = None
        self._control_tokens: ControlTokens | None = None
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

    @property
    def schemas(self) -> Schemas:
        """The schemas of the job's tools."""
        return self._schemas

    async def chat_form(self, engine: EngineClient) -> ChatForm:
        async with self._learning:
            if self._chat_form is None:
                rendered = {}
                for name, probe in chat_form.PROBES.items():
                    tools = {"tools": probe.tools} if probe.tools else {}
                    how = {"add_generation_prompt": probe.asks, **tools}
                    rendered[name] = await self._rendered(engine, probe.messages, **how)
                self._chat_form = ChatForm.learned_from(rendered)
        return self._chat_form

    async def call_form(self, engine: EngineClient) -> CallForm:
        takes_tools = (await self.chat_form(engine)).takes_tools
        async with self._learning:
            if self._call_form is None and takes_tools:
                how = {"tools": PROBE_TOOLS, "add_generation_prompt": False}
                rendered = {name: await self._rendered(engine, chat, **how) for name, chat in PROBES.items()}
                self._call_form = learn_form(rendered)
        return self._call_form or HermesForm()

    async def opens_reasoning(self, engine: EngineClient) -> bool:
        """Whether the template itself writes `<think>` at the end of a prompt."""
        if self._opens_reasoning is None:
            self._opens_reasoning = (await self._rendered(engine, _EXCHANGE[:1]) or "").rstrip().endswith("<think>")
        return self._opens_reasoning

    async def control_tokens(self, release: Path) -> ControlTokens:
        """The template's control tokens, read once, since every release has the same tokenizer."""
        self._control_tokens = self._control_tokens or await asyncio.to_thread(control_tokens, release)
        return self._control_tokens

    async def markers(self, release: Path) -> re.Pattern[str]:
        """What a tool's result must not spell. Every release has the same tokenizer."""
        self._markers = self._markers or await asyncio.to_thread(markers_of, release)
        return self._markers

    async def calls_in(self, engine: EngineClient, tokens: list[int]) -> list[Call]:
        """The tool calls in one turn. The turn is decoded afresh, since a completion's text lacks special tokens."""
        chat = await self.chat_form(engine)
        _, said = chat.reasoning.divide(await engine.detokenize(tokens), begins_inside=chat.opens_reasoning)
        return (await self.call_form(engine)).parse(said)

    async def _offer_tools(
        self, engine: EngineClient, messages: Messages, schemas: Schemas
    ) -> tuple[Messages, dict[str, Any]]:
        """The messages in the template's form, and what else the request needs for the model to learn of the tools."""
        if not schemas and is_plain(messages):
            return messages, {}
        messages, tools = (await self.chat_form(engine)).shown(messages, schemas)
        return messages, {"tools": tools} if tools else {}

    async def prompt(self, engine: EngineClient, messages: Messages, more_tools: Schemas | None = None) -> list[int]:
        """The tokens of a chat's prompt. `more_tools` are offered beside the job's."""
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
        if not (await self.chat_form(engine)).takes_tools:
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
