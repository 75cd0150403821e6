"""Sampling behind one prompt, through interruptions, changes of weights and engines that fail."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from yeto.config.job import Job
from yeto.exchange.nodes.assignment import EngineAbilities
from yeto.exchange.prompts import Row
from yeto.exchange.releases.mirror import LocalRelease
from yeto.exchange.routes import Routes
from yeto.exchange.samples import DropKind
from yeto.quant.files.checkpoint import image_token, stop_tokens
from yeto.quant.files.tensor_file import Array
from yeto.sampler.rollouts.image_prompt import ImagePrompt
from yeto.sampler.rollouts.prompts import Prompter
from yeto.serving.client import Completion, EngineClient, EngineError, RequestRefused, WrongReply
from yeto.serving.replica_pool import ReplicaPool
from yeto.tasks.environments.sessions import Environments
from yeto.tasks.rewards.dispatch import Rewards

ResultT = TypeVar("ResultT")
SENDS = 3
"""The most engines that get one request, since the request may be what kills them."""
_MAX_IDLE_REQUESTS = 30
end_tokens = functools.lru_cache(2)(stop_tokens)
_image_token = functools.lru_cache(2)(image_token)


class Dropped(Exception):
    """Why a prompt gives no group."""

    def __init__(self, reason: str, kind: DropKind = "row") -> None:
        super().__init__(reason)
        self.kind = kind


async def ask_engine(
    pool: ReplicaPool, oldest_step: int, request: Callable[[EngineClient, LocalRelease], Awaitable[ResultT]]
) -> ResultT:
    """Send a request to the least busy replica whose release is new enough, and again if that engine fails."""
    for _ in range(SENDS):
        try:
            async with pool.serving(oldest_step) as (engine, release):
                return await request(engine, release)
        except RequestRefused as refusal:
            raise Dropped(f"the engine refused it: {refusal}", "engine") from None
        except EngineError as error:
            last_error = error
    raise Dropped(f"the engine failed on it {SENDS} times: {last_error}", "engine")


@dataclass(frozen=True)
class RolloutContext:
    """What every rollout on a node shares."""

    job: Job
    context: int
    """The most tokens in one sequence."""
    replica_pool: ReplicaPool
    rewards: Rewards
    prompter: Prompter
    read_image: Callable[[str], bytes]
    abilities: EngineAbilities = field(default_factory=EngineAbilities)
    environments: Environments | None = None
    write_image: Callable[[bytes], object] = lambda _: None
    """Keeps an environment's image for the trainer."""


@dataclass(frozen=True)
class Sampling:
    answers: int
    temperature: float
    top_p: float = 1.0
    keeps_routes: bool = False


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
    routes: list[Array] = field(default_factory=list)
    """The experts of its inputs so far, from the prompt's first token on. Each keeps those that it first got."""
    turn_start: int = 0
    """Where in `tokens` the model's latest turn begins."""
    has_end_token: bool = False
    """Whether that turn ended on the model's own token, and not at a string or a limit."""

    @property
    def routed_tokens(self) -> int:
        return sum(map(len, self.routes))

    def extend(self, tokens: list[int], logprobs: list[float] | None, step: int) -> None:
        """Add tokens that release `step` sampled. Tokens without log-probs are a tool's."""
        self.tokens += tokens
        self.logprobs += logprobs or [0.0] * len(tokens)
        self.mask += [int(logprobs is not None)] * len(tokens)
        if self.releases and self.releases[-1][0] == step:
            _, token_count = self.releases[-1]
            self.releases[-1] = (step, token_count + len(tokens))
        elif tokens:
            self.releases.append((step, len(tokens)))

    def tell(self, tokens: list[int]) -> None:
        """Add what the model is told before its next turn."""
        last_step, _ = self.releases[-1]
        self.extend(tokens, None, last_step)
        self.turn_start = len(self.tokens)

    @property
    def said(self) -> list[int]:
        """The latest turn, without the token that ended it."""
        return self.tokens[self.turn_start : len(self.tokens) - self.has_end_token]

    def cut_off(self, count: int, prompt_length: int) -> None:
        """Take back the last tokens."""
        length = len(self.tokens) - count
        del self.tokens[length:], self.logprobs[length:], self.mask[length:]
        if self.routes:
            self.routes = [np.concatenate(self.routes)[: prompt_length + length - 1]]
        while count:
            step, token_count = self.releases.pop()
            if token_count > count:
                self.releases.append((step, token_count - count))
            count = max(0, count - token_count)


@dataclass
class Generation:
    """One prompt, and how the answers behind it are sampled."""

    rollout_context: RolloutContext
    row: Row
    sampling: Sampling
    number: int
    """The prompt's number in the run."""
    oldest_step: int
    """No older release may sample it."""
    _prompt: list[int] = field(default_factory=list)
    _image_prompt: ImagePrompt | None = None
    _digest: str = ""

    @property
    def _job(self) -> Job:
        return self.rollout_context.job

    async def _sample(self, partials: list[PartialAnswer]) -> None:
        """Continue answers that are alike so far, in one request."""
        first = partials[0]
        abilities = self.rollout_context.abilities
        # No two answers of a run, and no two requests of one answer, share a seed.
        seed = (first.requests << 52) + (self._job.seed << 32) + self.number * self.sampling.answers + first.index
        settings: dict[str, Any] = {
            "n": len(partials),
            "max_tokens": self._tokens_left_in_turn(first),
            "seed": seed % 2**62 if abilities.takes_seeds else None,
            "temperature": self.sampling.temperature,
            "top_p": self.sampling.top_p,
            "first_route": first.routed_tokens,
            "stop": self._job.rollout.stop,
        }
        can_continue = not self._image_prompt or abilities.continues_images or bool(self._job.tools.functions)

        async def request(engine: EngineClient, release: LocalRelease) -> None:
            self._digest = release.digest
            completions = await self._complete(engine, release, first.tokens, settings)
            for partial, completion in zip(partials, completions, strict=True):
                partial.requests += 1
                partial.finish_reason = completion.finish_reason
                if completion.tokens and (can_continue or completion.finish_reason != "abort"):
                    partial.extend(completion.tokens, completion.logprobs, release.manifest.step)
                    partial.turn.append(completion)
                    self._add_routes(partial, completion)

        await self.ask_engine(request)

    def _add_routes(self, partial: PartialAnswer, completion: Completion) -> None:
        """Keep the completion's routed experts. Their number must be exact, since a shift is worse than none."""
        if not self.sampling.keeps_routes:
            return
        routes = completion.routes
        if routes is None and completion.finish_reason == "abort":  # the next request asks for them again
            return
        wanted = len(self._prompt) + len(partial.tokens) - 1 - partial.routed_tokens
        if routes is None or routes.ndim != 3 or len(routes) != wanted:
            got = "no routed experts" if routes is None else f"routed experts of the shape {list(routes.shape)}"
            raise WrongReply(f"The engine gave {got} for {wanted} tokens. Set trainer.replay_routing to false.")
        partial.routes.append(routes)

    async def _stored_routes(self, partial: PartialAnswer, inputs: slice) -> Routes | None:
        if not partial.routes:
            return None
        return await asyncio.to_thread(lambda: Routes.of(np.concatenate(partial.routes)[inputs]))

    async def _complete(
        self, engine: EngineClient, release: LocalRelease, answer_so_far: list[int], settings: dict[str, Any]
    ) -> list[Completion]:
        settings = settings | {"stop_tokens": end_tokens(release.folder)}
        if not self._image_prompt:
            return await engine.complete(self._prompt + answer_so_far, **settings)
        if answer_so_far:
            return await self._image_prompt.go_on(engine, answer_so_far, _image_token(release.folder), **settings)
        completions = await self._image_prompt.begin(engine, **settings)
        self._prompt = self._image_prompt.tokens
        return completions

    async def _finish_turn(self, partial: PartialAnswer) -> str:
        """Go on after each interruption until the model stops or runs out of room. Returns the turn's text."""
        fruitless_requests = 0
        while partial.finish_reason == "abort" and self.rollout_context.replica_pool.interrupts:
            if fruitless_requests == _MAX_IDLE_REQUESTS:
                break
            length_before = len(partial.tokens)
            if self._tokens_left_in_turn(partial):
                await self._sample([partial])
            else:
                partial.finish_reason = "length"
            fruitless_requests = fruitless_requests + 1 if len(partial.tokens) == length_before else 0
        if partial.finish_reason not in ("stop", "length") or not partial.turn:
            raise Dropped(f"the engine ended an answer with {partial.finish_reason!r}", "engine")

        pieces = partial.turn
        ends_at_string = await self._ends_at_string(partial)
        partial.turn = []
        partial.has_end_token = partial.finish_reason == "stop" and not ends_at_string
        if len(pieces) == 1 and not self._job.rollout.keep_special_tokens and not self._job.rollout.stop:
            return pieces[0].text
        # A piece's text may end in half of a character, so the pieces are decoded together.
        return await self.decode(partial.said)

    async def _ends_at_string(self, partial: PartialAnswer) -> bool:
        """Whether the turn holds one of rollout.stop. An engine misses one that an interruption has split."""
        turn = partial.tokens[partial.turn_start :]

        async def has_string(length: int) -> bool:
            text = await self.decode(turn[:length])
            return any(stop in text for stop in self._job.rollout.stop)

        if not self._job.rollout.stop or not turn:
            return False
        ends = await self.ask_for_release(end_tokens)
        length = len(turn) - (turn[-1] in ends)
        if not await has_string(length):
            return False
        too_short = length - 1 if len(partial.turn) == 1 else 0
        while length - too_short > 1:
            middle = (too_short + length) // 2
            if await has_string(middle):
                length = middle
            else:
                too_short = middle
        partial.cut_off(len(turn) - length, len(self._prompt))
        partial.finish_reason = "stop"
        return True

    async def decode(self, tokens: list[int]) -> str:
        return await self.ask_engine(lambda engine, _: engine.detokenize(tokens))

    async def ask_for_release(self, read: Callable[[Path], ResultT]) -> ResultT:
        """Read something that is the same in every release's folder."""
        return await self.ask_engine(lambda _, release: asyncio.to_thread(read, release.folder))

    async def ask_engine(self, request: Callable[[EngineClient, LocalRelease], Awaitable[ResultT]]) -> ResultT:
        return await ask_engine(self.rollout_context.replica_pool, self.oldest_step, request)

    def _require_short_prompt(self) -> None:
        length = len(self._prompt)
        limit = self._job.rollout.max_prompt_tokens
        if length > limit:
            raise Dropped(f"its {length} tokens exceed rollout.max_prompt_tokens, {limit}")
        if length >= self.rollout_context.context:
            raise Dropped(f"its {length} tokens fill the model's context of {self.rollout_context.context}")

    def _tokens_left(self, partial: PartialAnswer) -> int:
        longest_answer = min(self._job.rollout.max_new_tokens, self.rollout_context.context - len(self._prompt))
        return longest_answer - len(partial.tokens)

    def _tokens_left_in_turn(self, partial: PartialAnswer) -> int:
        return self._tokens_left(partial)
