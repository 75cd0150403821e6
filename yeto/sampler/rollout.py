"""From one prompt to one group of scored answers."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from yeto.config.job import Job
from yeto.exchange.prompts import Row
from yeto.exchange.releases.mirror import LocalRelease
from yeto.exchange.samples import Answer, Group
from yeto.quant.checkpoint import image_token, stop_tokens
from yeto.sampler.client import Completion, EngineClient, EngineError, RequestRefused
from yeto.sampler.image_prompt import PicturedPrompt
from yeto.sampler.prompting import Prompter
from yeto.sampler.replica_pool import ReplicaPool
from yeto.tasks.rewards import Rewards
from yeto.tasks.tools import as_responses, find_calls
from yeto.tasks.workers import CallFailed

ResultT = TypeVar("ResultT")
SENDS = 3
"""A request that outlasts so many engines may be what kills them."""
_MAX_IDLE_REQUESTS = 30
_stop_tokens = functools.lru_cache(2)(stop_tokens)
_image_token = functools.lru_cache(2)(image_token)


class _Dropped(Exception):
    pass


@dataclass(frozen=True)
class RolloutContext:
    """What every rollout on a node shares."""

    job: Job
    context: int
    fleet: ReplicaPool
    rewards: Rewards
    prompter: Prompter
    read_image: Callable[[str], bytes]


@dataclass(frozen=True)
class Sampling:
    answers: int
    temperature: float
    top_p: float = 1.0


@dataclass
class PartialAnswer:
    """An answer so far. Each token keeps the log-prob and the release under which it was drawn."""

    index: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)
    releases: list[tuple[int, int]] = field(default_factory=list)
    requests: int = 0
    finish_reason: str = "abort"
    turn: list[Completion] = field(default_factory=list)
    """The pieces since the last tool results."""

    def extend(self, tokens: list[int], logprobs: list[float] | None, step: int) -> None:
        """Without log-probs, they are a tool's."""
        self.tokens += tokens
        self.logprobs += logprobs or [0.0] * len(tokens)
        self.mask += [int(logprobs is not None)] * len(tokens)
        earlier = self.releases.pop()[1] if self.releases and self.releases[-1][0] == step else 0
        if earlier + len(tokens):
            self.releases.append((step, earlier + len(tokens)))


@dataclass
class Rollout:
    shop: RolloutContext
    row: Row
    sampling: Sampling
    number: int
    """The prompt's, in the run."""
    oldest_step: int
    _prompt: list[int] = field(default_factory=list)
    _pictured: PicturedPrompt | None = None
    _digest: str = ""

    async def group(self, row_number: int) -> Group:
        """A prompt that can't give a whole group gives one with the reason, so that its budget returns."""
        drafts = [PartialAnswer(index) for index in range(self.sampling.answers)]
        try:
            if self.row.images:
                images = [await asyncio.to_thread(self.shop.read_image, digest) for digest in self.row.images]
                chat = await self._ask(lambda engine, _: self.shop.prompter.chat(engine, self.row.messages))
                self._pictured = PicturedPrompt(chat, images)
            else:
                self._prompt = await self._ask(lambda engine, _: self.shop.prompter.prompt(engine, self.row.messages))
                self._require_short_prompt()
            await self._sample(drafts)
            self._require_short_prompt()
            answers = await asyncio.gather(*map(self._finish, drafts), return_exceptions=True)
            failures = [each for each in answers if isinstance(each, BaseException)]
            if failures:
                raise min(failures, key=lambda each: isinstance(each, _Dropped))
        except _Dropped as reason:
            return Group(prompt=self.number, row=row_number, dropped=f"row {row_number + 1}: {reason}")
        return Group(
            prompt=self.number,
            row=row_number,
            prompt_tokens=self._prompt,
            images=self.row.images,
            answers=[each for each in answers if isinstance(each, Answer)],
            release_digest=self._digest,
        )

    async def _ask(self, request: Callable[[EngineClient, LocalRelease], Awaitable[ResultT]]) -> ResultT:
        for _ in range(SENDS):
            try:
                async with self.shop.fleet.serving(self.oldest_step) as (engine, release):
                    return await request(engine, release)
            except RequestRefused as refusal:
                raise _Dropped(f"the engine refused it: {refusal}") from None
            except EngineError as error:
                last = error
        raise _Dropped(f"the engine failed on it {SENDS} times: {last}")

    def _require_short_prompt(self) -> None:
        length = len(self._prompt)
        limit = self.shop.job.rollout.max_prompt_tokens
        if length > limit:
            raise _Dropped(f"its {length} tokens exceed rollout.max_prompt_tokens, {limit}")
        if length >= self.shop.context:
            raise _Dropped(f"its {length} tokens fill the model's context of {self.shop.context}")

    def _room(self, draft: PartialAnswer) -> int:
        return min(self.shop.job.rollout.max_new_tokens, self.shop.context - len(self._prompt)) - len(draft.tokens)

    async def _sample(self, drafts: list[PartialAnswer]) -> None:
        """For drafts that are alike so far. No two answers of a run, and no two requests of one, share a seed."""
        job = self.shop.job
        first = drafts[0]
        seed = (first.requests << 52) + (job.seed << 32) + self.number * self.sampling.answers + first.index
        how: dict[str, Any] = {"n": len(drafts), "max_tokens": self._room(first), "seed": seed % 2**62}
        how |= {"temperature": self.sampling.temperature, "top_p": self.sampling.top_p}
        # Only a job with tools asks for a vLLM that can go on from token ids beside an image.
        starts_afresh = self._pictured and not job.tools.functions

        async def request(engine: EngineClient, release: LocalRelease) -> None:
            how["stop_tokens"] = _stop_tokens(release.folder)
            self._digest = release.digest
            if not self._pictured:
                pieces = await engine.complete(self._prompt + first.tokens, **how)
            elif first.tokens:
                pieces = await self._pictured.go_on(engine, first.tokens, _image_token(release.folder), **how)
            else:
                pieces = await self._pictured.begin(engine, **how)
                self._prompt = self._pictured.tokens
            for draft, piece in zip(drafts, pieces, strict=True):
                draft.requests = draft.requests + 1
                draft.finish_reason = piece.finish_reason
                if piece.tokens and not (starts_afresh and piece.finish_reason == "abort"):
                    draft.extend(piece.tokens, piece.logprobs, release.manifest.step)
                    draft.turn.append(piece)

        await self._ask(request)

    async def _end_turn(self, draft: PartialAnswer) -> str:
        """Go on until the model stops or runs out of room, and return the turn's text."""
        idle = 0
        while draft.finish_reason == "abort" and self.shop.fleet.interrupts and idle < _MAX_IDLE_REQUESTS:
            before = len(draft.tokens)
            if self._room(draft):
                await self._sample([draft])
            else:
                draft.finish_reason = "length"
            idle = idle + 1 if len(draft.tokens) == before else 0
        if draft.finish_reason not in ("stop", "length") or not draft.turn:
            raise _Dropped(f"the engine ended an answer with {draft.finish_reason!r}")
        pieces = draft.turn
        draft.turn = []
        if len(pieces) == 1:
            return pieces[0].text
        tokens = [token for piece in pieces for token in piece.tokens]  # each text may hold half of a character
        return await self._ask(
            lambda engine, _: engine.detokenize(tokens[:-1] if draft.finish_reason == "stop" else tokens)
        )

    async def _use_tools(self, draft: PartialAnswer, calls: list[str]) -> str | None:
        """The results, unless they would leave the model no room to answer."""
        prompter = self.shop.prompter
        outputs = await prompter.toolbox.answer(calls)
        tokens = await self._ask(lambda engine, _: prompter.tool_turn(engine, outputs, draft.tokens[-1]))
        if len(tokens) >= self._room(draft):
            draft.finish_reason = "length"
            return None
        draft.extend(tokens, None, draft.releases[-1][0])
        await self._sample([draft])
        return as_responses(outputs)

    async def _finish(self, draft: PartialAnswer) -> Answer:
        tools = self.shop.job.tools
        texts = [await self._end_turn(draft)]
        for _ in range(tools.max_turns if tools.functions else 0):
            calls = find_calls(texts[-1]) if draft.finish_reason == "stop" else []
            if not calls or (results := await self._use_tools(draft, calls)) is None:
                break
            texts += [results, await self._end_turn(draft)]
        try:
            scores = await self.shop.rewards.score(self.row, "\n".join(texts))
        except CallFailed as failure:
            raise _Dropped(f"the reward failed: {failure}") from None
        return Answer.model_validate(
            {
                **{name: getattr(draft, name) for name in ("tokens", "logprobs", "mask", "releases")},
                "reward": scores.pop("score"),
                "extras": scores,
                "text": "\n".join(texts),
                "truncated": draft.finish_reason == "length",
                "tool_turns": len(texts) // 2,
            }
        )
