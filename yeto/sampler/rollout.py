"""From one prompt to one group of scored answers."""

import asyncio
import functools
from collections.abc import Awaitable, Iterable
from dataclasses import dataclass

from yeto.exchange.samples import Answer, Group, OwnPrompt, TokenSequence
from yeto.sampler.episode import Episode
from yeto.sampler.generation import SENDS as SENDS
from yeto.sampler.generation import Dropped, Generation, end_tokens
from yeto.sampler.generation import PartialAnswer as PartialAnswer
from yeto.sampler.generation import ResultT as ResultT
from yeto.sampler.generation import RolloutContext as RolloutContext
from yeto.sampler.generation import Sampling as Sampling
from yeto.sampler.image_prompt import ImagePrompt
from yeto.tasks.built_in import PAY_FOR_THINKING
from yeto.tasks.rewards import has_reward, reward_for
from yeto.tasks.tool_parsers.forms import Call
from yeto.tasks.tools import as_responses
from yeto.tasks.workers import CallFailed


def _scored(answer: Answer, scores: dict[str, float]) -> Answer:
    """On top of what its environment has paid."""
    extras = {name: value for name, value in scores.items() if name != "score"}
    return answer.model_copy(update={"reward": answer.reward + scores["score"], "extras": answer.extras | extras})


def _behind(prompt: OwnPrompt, answer: Answer) -> Answer:
    """The answer without its own copies of its group's prompt."""

    def own_prompt(sequence: TokenSequence) -> dict[str, OwnPrompt | None]:
        own = sequence.prompt
        return {"prompt": None if own and (own.tokens, own.images) == (prompt.tokens, prompt.images) else own}

    later = [sequence.model_copy(update=own_prompt(sequence)) for sequence in answer.later_sequences]
    return answer.model_copy(update={**own_prompt(answer), "later_sequences": later})


@dataclass
class Rollout(Generation):
    """One prompt's way to a group. The methods stand in the order in which they run."""

    async def group(self, row_number: int) -> Group:
        """Sample and score the prompt's answers. A prompt that fails gives an empty group, with the reason."""
        try:
            plays = self._job.environment_for(self.row.data_source)
            prompt, answers = await (self._play_episodes() if plays else self._answer_prompt())
        except Dropped as reason:
            return Group(prompt=self.number, row=row_number, dropped=f"row {row_number + 1}: {reason}")
        return Group(
            prompt=self.number,
            row=row_number,
            prompt_tokens=prompt.tokens,
            images=prompt.images,
            answers=answers,
            release_digest=self._digest,
            prompt_routes=prompt.routes,
        )

    async def _play_episodes(self) -> tuple[OwnPrompt, list[Answer]]:
        answers = await self._finish_and_score(self._play(index) for index in range(self.sampling.answers))
        prompt = answers[0].prompt
        assert prompt
        return prompt, [_behind(prompt, answer) for answer in answers]

    async def _play(self, index: int) -> Answer:
        environments = self.rollout_context.environments
        assert environments
        try:
            play = functools.partial(self._play_once, index)
            answer, self._digest = await environments.retrying(self.row, play)
        except CallFailed as failure:
            raise Dropped(f"the environment failed: {failure}") from None
        return answer

    async def _play_once(self, index: int) -> tuple[Answer, str]:
        episode = Episode(
            Generation(self.rollout_context, self.row, self.sampling, self.number, self.oldest_step), index
        )
        return await episode.play(), episode.release_digest

    async def _answer_prompt(self) -> tuple[OwnPrompt, list[Answer]]:
        partials = [PartialAnswer(index) for index in range(self.sampling.answers)]
        await self._prepare_prompt()
        await self._sample(partials)
        self._require_short_prompt()  # only now is the length of a prompt with images known
        answers = await self._finish_and_score(map(self._finish, partials))
        routes = await self._stored_routes(partials[0], slice(len(self._prompt)))  # the answers share it
        return OwnPrompt(tokens=self._prompt, images=self.row.images, routes=routes), answers

    async def _prepare_prompt(self) -> None:
        prompter = self.rollout_context.prompter
        if self.row.images:
            images = [await asyncio.to_thread(self.rollout_context.read_image, digest) for digest in self.row.images]
            chat = await self.ask_engine(lambda engine, _: prompter.chat(engine, self.row.messages))
            self._image_prompt = ImagePrompt(chat, images)
        else:
            self._prompt = await self.ask_engine(lambda engine, _: prompter.prompt(engine, self.row.messages))
            self._require_short_prompt()

    async def _finish_and_score(self, unscored: Iterable[Awaitable[Answer]]) -> list[Answer]:
        """An answer is scored as soon as it ends, unless the reward takes the whole group."""
        rewards = self.rollout_context.rewards
        if not has_reward(self._job, self.row.data_source):
            return await self._finish_all(unscored)

        async def finish_and_score(finishing: Awaitable[Answer]) -> Answer:
            answer = await finishing
            return _scored(answer, await rewards.score(self.row, answer.text, answer.tool_turns))

        try:
            if not await rewards.takes_groups(self.row):
                return await self._finish_all(map(finish_and_score, unscored))
            answers = await self._finish_all(unscored)
            scores = await rewards.score_group(self.row, [(answer.text, answer.tool_turns) for answer in answers])
        except CallFailed as failure:
            raise Dropped(f"the reward failed: {failure}") from None
        return list(map(_scored, answers, scores))

    async def _finish_all(self, work: Iterable[Awaitable[Answer]]) -> list[Answer]:
        results = await asyncio.gather(*work, return_exceptions=True)
        failures = [result for result in results if isinstance(result, BaseException)]
        if failures:
            # An error that ends the worker must not hide behind one that only drops the group.
            raise next((failure for failure in failures if not isinstance(failure, Dropped | CallFailed)), failures[0])
        return [result for result in results if isinstance(result, Answer)]

    async def _finish(self, partial: PartialAnswer) -> Answer:
        """Take one answer through its turns and tool calls. It has no reward yet."""
        tools = self._job.tools
        texts = [await self._finish_turn(partial)]
        tool_turns = 0
        while tools.functions and tool_turns < tools.max_turns and partial.finish_reason == "stop":
            calls = await self._calls_in(partial.said)
            if not calls:
                break
            results = await self._run_tools(partial, calls)
            if results is None:
                break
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
        return await self.ask_engine(lambda engine, _: self.rollout_context.prompter.calls_in(engine, turn))

    async def _opening(self) -> str:
        """The `<think>` that a template may have written for the model. Other rewards get the text as verl gives it."""
        if reward_for(self._job, self.row.data_source).lower() not in PAY_FOR_THINKING:
            return ""
        is_open = await self.ask_engine(lambda engine, _: self.rollout_context.prompter.opens_reasoning(engine))
        return "<think>" if is_open else ""

    async def _run_tools(self, partial: PartialAnswer, calls: list[Call]) -> str | None:
        """Add the calls' results to the answer, and return their text. None if they would leave the model no room."""
        prompter = self.rollout_context.prompter
        markers = await self.ask_engine(lambda _, release: prompter.markers(release.folder))
        outputs = await prompter.tool_runner.run(calls, self.row, markers)
        names = [call.name or "tool" for call in calls]
        closing = []
        if not partial.has_end_token:
            ends = await self.ask_for_release(end_tokens)
            closing = await self.ask_engine(lambda engine, _: prompter.closing(engine, ends))
        last_token = partial.tokens[-1] if partial.has_end_token else next(iter(closing), -1)
        tokens = closing + await self.ask_engine(
            lambda engine, _: prompter.tool_turn(engine, outputs, last_token, names)
        )
        if len(tokens) >= self._tokens_left(partial):
            partial.finish_reason = "length"
            return None
        partial.tell(tokens)
        return as_responses(outputs)
