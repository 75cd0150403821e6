"""From one prompt to one group of scored answers."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from yeto.config.job import Job
from yeto.exchange.assignment import EngineAbilities
from yeto.exchange.prompts import Row
from yeto.exchange.releases.mirror import LocalRelease
from yeto.exchange.routes import Routes
from yeto.exchange.samples import Answer, Group
from yeto.quant.checkpoint import image_token, stop_tokens
from yeto.quant.tensor_file import Array
from yeto.sampler.client import Completion, EngineClient, EngineError, RequestRefused, WrongReply
from yeto.sampler.image_prompt import ImagePrompt
from yeto.sampler.prompting import Prompter
from yeto.sampler.replica_pool import ReplicaPool
from yeto.tasks.rewards import Rewards, reward_for
from yeto.tasks.tool_parsers.forms import Call
from yeto.tasks.tools import as_responses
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
    """The most tokens in one sequence."""
    replica_pool: ReplicaPool
    rewards: Rewards
    prompter: Prompter
    read_image: Callable[[str], bytes]
    abilities: EngineAbilities = field(default_factory=EngineAbilities)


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


def _scored(answer: Answer, scores: dict[str, float]) -> Answer:
    extras = {name: value for name, value in scores.items() if name != "score"}
    return answer.model_copy(update={"reward": scores["score"], "extras": extras})


@dataclass
class Rollout:
    """One prompt's way to a group. The methods stand in the order in which they run."""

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

    async def group(self, row_number: int) -> Group:
        """Sample and score the prompt's answers. A prompt that fails gives an empty group, with the reason."""
        partials = [PartialAnswer(index) for index in range(self.sampling.answers)]
        try:
            await self._prepare_prompt()
            await self._sample(partials)
            self._require_short_prompt()  # only now is the length of a prompt with images known
            answers = await self._finish_and_score(partials)
            prompt_routes = await self._stored_routes(partials[0], slice(len(self._prompt)))  # the answers share it
        except _Dropped as reason:
            return Group(prompt=self.number, row=row_number, dropped=f"row {row_number + 1}: {reason}")
        return Group(
            prompt=self.number,
            row=row_number,
            prompt_tokens=self._prompt,
            images=self.row.images,
            answers=answers,
            release_digest=self._digest,
            prompt_routes=prompt_routes,
        )

    async def _prepare_prompt(self) -> None:
        prompter = self.rollout_context.prompter
        if self.row.images:
            images = [await asyncio.to_thread(self.rollout_context.read_image, digest) for digest in self.row.images]
            chat = await self._ask_engine(lambda engine, _: prompter.chat(engine, self.row.messages))
            self._image_prompt = ImagePrompt(chat, images)
        else:
            self._prompt = await self._ask_engine(lambda engine, _: prompter.prompt(engine, self.row.messages))
            self._require_short_prompt()

    async def _sample(self, partials: list[PartialAnswer]) -> None:
        """Continue answers that are alike so far, in one request."""
        first = partials[0]
        abilities = self.rollout_context.abilities
        # No two answers of a run, and no two requests of one answer, share a seed.
        seed = (first.requests << 52) + (self._job.seed << 32) + self.number * self.sampling.answers + first.index
        settings: dict[str, Any] = {
            "n": len(partials),
            "max_tokens": self._tokens_left(first),
            "seed": seed % 2**62 if abilities.takes_seeds else None,
            "temperature": self.sampling.temperature,
            "top_p": self.sampling.top_p,
            "first_route": first.routed_tokens,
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

        await self._ask_engine(request)

    def _add_routes(self, partial: PartialAnswer, completion: Completion) -> None:
        """Routes that were one token off would be worse than none, so their number must be exact."""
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
        settings = settings | {"stop_tokens": _stop_tokens(release.folder)}
        if not self._image_prompt:
            return await engine.complete(self._prompt + answer_so_far, **settings)
        if answer_so_far:
            return await self._image_prompt.go_on(engine, answer_so_far, _image_token(release.folder), **settings)
        completions = await self._image_prompt.begin(engine, **settings)
        self._prompt = self._image_prompt.tokens
        return completions

    async def _finish_and_score(self, partials: list[PartialAnswer]) -> list[Answer]:
        """An answer is scored as soon as it ends, unless the reward takes the whole group."""
        rewards = self.rollout_context.rewards

        async def finish_and_score(partial: PartialAnswer) -> Answer:
            answer = await self._finish(partial)
            return _scored(answer, await rewards.score(self.row, answer.text, answer.tool_turns))

        try:
            if not await rewards.takes_groups(self.row):
                return await self._finish_all(map(finish_and_score, partials))
            answers = await self._finish_all(map(self._finish, partials))
            scores = await rewards.score_group(self.row, [(answer.text, answer.tool_turns) for answer in answers])
        except CallFailed as failure:
            raise _Dropped(f"the reward failed: {failure}") from None
        return list(map(_scored, answers, scores))

    async def _finish_all(self, work: Iterable[Awaitable[Answer]]) -> list[Answer]:
        results = await asyncio.gather(*work, return_exceptions=True)
        failures = [result for result in results if isinstance(result, BaseException)]
        if failures:
            # An error that ends the worker must not hide behind one that only drops the group.
            raise next((failure for failure in failures if not isinstance(failure, _Dropped | CallFailed)), failures[0])
        return [result for result in results if isinstance(result, Answer)]

    async def _finish(self, partial: PartialAnswer) -> Answer:
        """Take one answer through its turns and tool calls. It has no reward yet."""
        tools = self._job.tools
        texts = [await self._finish_turn(partial)]
        turn_start = 0
        tool_turns = 0
        while tools.functions and tool_turns < tools.max_turns and partial.finish_reason == "stop":
            calls = await self._calls_in(partial.tokens[turn_start:-1])
            if not calls:
                break
            results = await self._run_tools(partial, calls)
            if results is None:
                break
            turn_start = len(partial.tokens)
            await self._sample([partial])
            texts += [results, await self._finish_turn(partial)]
            tool_turns += 1

        return Answer.model_validate(
            {
                "tokens": partial.tokens,
                "logprobs": partial.logprobs,
                "mask": partial.mask,
                "releases": partial.releases,
                "reward": 0,
                "text": await self._opening() + "\n".join(texts),
                "truncated": partial.finish_reason == "length",
                "tool_turns": tool_turns,
                "routes": await self._stored_routes(partial, slice(len(self._prompt), None)),
            }
        )

    async def _calls_in(self, turn: list[int]) -> list[Call]:
        return await self._ask_engine(lambda engine, _: self.rollout_context.prompter.calls_in(engine, turn))

    async def _opening(self) -> str:
        """`geometry3k` pays for a `<think>` at the start, which a template may have written for the model."""
        if reward_for(self._job, self.row.data_source).lower() != "geometry3k":
            return ""
        is_open = await self._ask_engine(lambda engine, _: self.rollout_context.prompter.opens_reasoning(engine))
        return "<think>" if is_open else ""

    async def _finish_turn(self, partial: PartialAnswer) -> str:
        """Go on after each interruption until the model stops or runs out of room. Returns the turn's text."""
        fruitless_requests = 0
        while partial.finish_reason == "abort" and self.rollout_context.replica_pool.interrupts:
            if fruitless_requests == _MAX_IDLE_REQUESTS:
                break
            length_before = len(partial.tokens)
            if self._tokens_left(partial):
                await self._sample([partial])
            else:
                partial.finish_reason = "length"
            fruitless_requests = fruitless_requests + 1 if len(partial.tokens) == length_before else 0
        if partial.finish_reason not in ("stop", "length") or not partial.turn:
            raise _Dropped(f"the engine ended an answer with {partial.finish_reason!r}")

        pieces = partial.turn
        partial.turn = []
        keeps_special_tokens = self._job.rollout.keep_special_tokens
        if len(pieces) == 1 and not keeps_special_tokens:
            return pieces[0].text
        # A piece's text may end in half of a character, so the pieces are decoded together.
        tokens = [token for piece in pieces for token in piece.tokens]
        if partial.finish_reason == "stop":
            tokens.pop()
        return await self._ask_engine(lambda engine, _: engine.detokenize(tokens))

    async def _run_tools(self, partial: PartialAnswer, calls: list[Call]) -> str | None:
        """Add the calls' results to the answer, and return their text. None if they would leave the model no room."""
        prompter = self.rollout_context.prompter
        markers = await self._ask_engine(lambda _, release: prompter.markers(release.folder))
        outputs = await prompter.tool_runner.run(calls, self.row, markers)
        names = [call.name or "tool" for call in calls]
        tokens = await self._ask_engine(
            lambda engine, _: prompter.tool_turn(engine, outputs, partial.tokens[-1], names)
        )
        if len(tokens) >= self._tokens_left(partial):
            partial.finish_reason = "length"
            return None
        last_step, _ = partial.releases[-1]
        partial.extend(tokens, None, last_step)
        return as_responses(outputs)

    async def _ask_engine(self, request: Callable[[EngineClient, LocalRelease], Awaitable[ResultT]]) -> ResultT:
        """Send a request to the least busy replica, and again if that engine fails."""
        for _ in range(SENDS):
            try:
                async with self.rollout_context.replica_pool.serving(self.oldest_step) as (engine, release):
                    return await request(engine, release)
            except RequestRefused as refusal:
                raise _Dropped(f"the engine refused it: {refusal}") from None
            except EngineError as error:
                last_error = error
        raise _Dropped(f"the engine failed on it {SENDS} times: {last_error}")

    def _require_short_prompt(self) -> None:
        length = len(self._prompt)
        limit = self._job.rollout.max_prompt_tokens
        if length > limit:
            raise _Dropped(f"its {length} tokens exceed rollout.max_prompt_tokens, {limit}")
        if length >= self.rollout_context.context:
            raise _Dropped(f"its {length} tokens fill the model's context of {self.rollout_context.context}")

    def _tokens_left(self, partial: PartialAnswer) -> int:
        longest_answer = min(self._job.rollout.max_new_tokens, self.rollout_context.context - len(self._prompt))
        return longest_answer - len(partial.tokens)
