"""The one client for vLLM, vLLM-Ascend and the built-in engine."""

import asyncio
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp

from yeto.errors import YetoError

MODEL_NAME = "policy"


class EngineError(YetoError):
    """The engine failed, or its reply is not what was asked for."""


class RequestRefused(EngineError):
    """The engine will never take this request."""


@dataclass(frozen=True)
class Completion:
    tokens: list[int]
    logprobs: list[float]
    text: str
    finish_reason: str


def read_completions(reply: Any, prompt: list[int], n: int) -> list[Completion]:
    """vLLM ignores fields that it does not know, so what was asked for may simply be absent."""
    try:
        choices = sorted(reply["choices"], key=lambda choice: choice["index"])
        completions = [
            Completion(
                list(choice["token_ids"]),
                list(choice["logprobs"]["token_logprobs"]),
                choice["text"],
                choice["finish_reason"],
            )
            for choice in choices
        ]
        same_prompt = all(choice["prompt_token_ids"] == prompt for choice in choices)
    except (KeyError, TypeError):
        raise EngineError(
            "The engine's reply lacks token ids or log-probs. It must support `return_token_ids`."
        ) from None
    if len(completions) != n or not same_prompt or any(len(each.tokens) != len(each.logprobs) for each in completions):
        raise EngineError(f"The engine's reply is not {n} answers to the prompt sent, with a log-prob for each token.")
    return completions


class EngineClient:
    def __init__(self, session: aiohttp.ClientSession, port: int) -> None:
        self._session, self._url = session, f"http://127.0.0.1:{port}"

    async def _post(self, path: str, body: dict[str, Any] | None = None) -> Any:
        try:
            async with self._session.post(self._url + path, json=body) as response:
                text = await response.text()
            if response.status != 200:
                raise (RequestRefused if response.status == 400 else EngineError)(
                    f"{path} answered {response.status}: {text[:500]}"
                )
            return json.loads(text)
        except (aiohttp.ClientError, ValueError) as error:
            raise EngineError(f"The engine did not answer {path}: {error}") from None

    async def is_healthy(self) -> bool:
        try:
            async with self._session.get(f"{self._url}/health", timeout=aiohttp.ClientTimeout(5)) as response:
                return response.status == 200
        except (aiohttp.ClientError, asyncio.TimeoutError):
            return False

    async def tokenize(self, messages: list[dict[str, str]]) -> list[int]:
        reply = await self._post(
            "/tokenize", {"model": MODEL_NAME, "messages": messages, "add_generation_prompt": True}
        )
        return list(reply["tokens"])

    async def complete(
        self, prompt: list[int], *, n: int, max_tokens: int, temperature: float, seed: int, stop_tokens: list[int]
    ) -> list[Completion]:
        """Answer i uses `seed + i`. Nothing truncates the distribution, as that would bias the importance weights."""
        body = {"model": MODEL_NAME, "prompt": prompt, "n": n, "max_tokens": max_tokens, "temperature": temperature}
        body |= {"seed": seed, "top_p": 1.0, "stop_token_ids": stop_tokens, "logprobs": 0}
        body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
        return read_completions(await self._post("/v1/completions", body), prompt, n)

    async def reload(self, folder: Path) -> None:
        await self._post("/pause?mode=wait")  # this also clears the prefix cache
        await self._post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
        await self._post("/resume")
