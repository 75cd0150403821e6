"""A row, and the results of tool calls, as the engine's tokens."""

import base64
from collections.abc import Sequence
from typing import Any

from yeto.config.job import Job
from yeto.exchange.prompts import IMAGE_MARK
from yeto.sampler.client import EngineClient
from yeto.tasks.tools import Toolbox, as_responses, instructions

Messages = list[dict[str, Any]]
_EXCHANGE: Messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


def with_images(messages: Messages, images: Sequence[bytes]) -> Messages:
    """For the chat route: each mark becomes an image's data URL."""
    remaining, shown = iter(images), []
    for message in messages:
        parts: list[dict[str, Any]] = []
        for position, text in enumerate(message["content"].split(IMAGE_MARK)):
            if position:
                image = next(remaining)
                kind = "png" if image[1:4] == b"PNG" else "jpeg"
                url = f"data:image/{kind};base64,{base64.b64encode(image).decode()}"
                parts.append({"type": "image_url", "image_url": {"url": url}})
            parts += [{"type": "text", "text": text}] if text else []
        shown.append({**message, "content": parts})
    return shown


class Prompter:
    def __init__(self, job: Job, toolbox: Toolbox) -> None:
        self.options, self.toolbox = job.prompts.template_options, toolbox
        self._schemas: list[dict[str, Any]] | None = None
        self._template_knows_tools = False

    async def prepare(self) -> None:
        self._schemas = [await self.toolbox.schema(name) for name in self.toolbox.settings.functions]

    async def prompt(self, engine: EngineClient, messages: Messages) -> list[int]:
        plain = await engine.tokenize(messages, self.options)
        if not self._schemas:
            return plain
        offered = await engine.tokenize(messages, self.options, tools=self._schemas)
        self._template_knows_tools = offered != plain
        if self._template_knows_tools:
            return offered
        system = [messages[0]["content"]] if messages[0]["role"] == "system" else []
        first = {"role": "system", "content": "\n\n".join([*system, instructions(self._schemas)])}
        return await engine.tokenize([first, *messages[len(system) :]], self.options)

    async def tool_turn(self, engine: EngineClient, outputs: list[str], last_token: int) -> list[int]:
        """What follows an answer that ended in `last_token`. It is cut from a made-up chat, so the real one stays."""
        results = [{"role": "tool", "content": output} for output in outputs]
        turn = results if self._template_knows_tools else [{"role": "user", "content": as_responses(outputs)}]
        before = await engine.tokenize(_EXCHANGE, self.options, add_generation_prompt=False)
        whole = await engine.tokenize([*_EXCHANGE, *turn], self.options)
        ends, count = [at for at, token in enumerate(whole) if token == last_token], before.count(last_token)
        if 0 < count <= len(ends):
            return whole[ends[count - 1] + 1 :]
        return whole[
            next((at for at, pair in enumerate(zip(before, whole, strict=False)) if pair[0] != pair[1]), len(before)) :
        ]
