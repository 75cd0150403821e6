"""From one prompt to one group of scored answers."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from dataclasses import dataclass, field

from yeto.exchange.samples import Answer, Group, OwnPrompt, TokenSequence
from yeto.sampler.rollouts.episode import Episode
from yeto.sampler.rollouts.generation import Dropped, Generation, PartialAnswer, end_tokens
from yeto.sampler.rollouts.image_prompt import ImagePrompt
from yeto.tasks.chat.chat_form import as_responses
from yeto.tasks.chat.tool_parsers.forms import Call
from yeto.tasks.environments.replay import Session
from yeto.tasks.rewards.built_in import SCORE_THE_REASONING
from yeto.tasks.rewards.dispatch import has_reward, reward_for
from yeto.tasks.workers.blame import KeepsFailing
from yeto.tasks.workers.process import CallFailed


def _scored(answer: Answer, scores: dict[str, float]) -> Answer:
    """Add the reward's scores to the answer, on top of its environment's reward."""
    extras = {name: value for name, value in scores.items() if name != "score"}
    return answer.model_copy(update={"reward": answer.reward + scores["score"], "extras": answer.extras | extras})


def _failed(answer: Answer, what: str, failure: KeepsFailing) -> Answer:
    """Mark the answer. It gets its reward once those of its group are known."""
    return answer.model_copy(update={"failure": f"the {what} failed: {failure}", "extras": {}})


def with_failure_reward(answers: Sequence[Answer], setting: float | None, peers: Iterable[Answer]) -> list[Answer]:
    """Give the answers that failed rollout.failure_reward, by default the lower of 0 and the lowest of `peers`."""
    reward = setting
    if reward is None:
        reward = min([0.0, *(peer.reward for peer in peers if not peer.failure)])
    return [answer.model_copy(update={"reward": reward}) if answer.failure else answer for answer in answers]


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

    _episodes: dict[int, Episode] = field(default_factory=dict)
    _scored_releases: set[int] = field(default_factory=set)

    @property
    def held_release(self) -> int | None:
        """The oldest release of the answers that have reached users' code."""
        played = (step for episode in self._episodes.values() for step in episode.releases)
        return min([*self._scored_releases, *played], default=None)

    async def group(self, row_number: int) -> Group:
        """Sample and score the prompt's answers. A prompt that fails gives an empty group, with the reason."""
        try:
            plays = self._job.environment_for(self.row.data_source)
            prompt, answers = await (self._play_episodes() if plays else self._answer_prompt())
        except Dropped as reason:
            dropped = f"row {row_number + 1}: {reason}"
            return Group(prompt=self.number, row=row_number, dropped=dropped, drop_kind=reason.kind)
        return Group(
            prompt=self.number,
            row=row_number,
            prompt_tokens=prompt.tokens,
            images=prompt.images,
            answers=with_failure_reward(answers, self._job.rollout.failure_reward, answers),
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

        async def play_once(session: Session) -> float:
            start = Generation(self.rollout_context, self.row, self.sampling, self.number, self.oldest_step)
            self._episodes[index] = Episode(start, index)
            return await self._episodes[index].play(session)

        try:
            await environments.play(self.row, play_once)
            answer = await self._episodes[index].answer()
        except KeepsFailing as failure:
            answer = _failed(await self._episodes[index].answer(), "environment", failure)
        except CallFailed as failure:
            raise Dropped(f"the environment failed: {failure}", "environment") from None
        self._digest = self._episodes[index].release_digest
        return answer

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
        control = await self.ask_engine(lambda _, release: prompter.control_tokens(release.folder))
        messages = control.as_text(self.row.messages)
        if self.row.images:
            images = [await asyncio.to_thread(self.rollout_context.read_image, digest) for digest in self.row.images]
            chat = await self.ask_engine(lambda engine, _: prompter.chat(engine, messages))
            self._image_prompt = ImagePrompt(chat, images)
        else:
            self._prompt = await self.ask_engine(lambda engine, _: prompter.prompt(engine, messages))
            self._require_short_prompt()

    async def _finish_and_score(self, unscored: Iterable[Awaitable[Answer]]) -> list[Answer]:
        """Finish and score the answers, each as soon as it ends, unless the reward takes the whole group."""
        rewards = self.rollout_context.rewards
        if not has_reward(self._job, self.row.data_source):
            return await self._finish_all(unscored)

        async def finish_and_score(finishing: Awaitable[Answer]) -> Answer:
            return await self._score(await finishing)

        try:
            if await rewards.takes_groups(self.row):
                return await self._score_together(await self._finish_all(unscored))
            return await self._finish_all(map(finish_and_score, unscored))
        except CallFailed as failure:
            raise Dropped(f"the reward failed: {failure}", "reward") from None

    async def _score(self, answer: Answer) -> Answer:
        if answer.failure:
            return answer
        self._scored_releases.update(step for step, _ in answer.releases)
        try:
            return _scored(answer, await self.rollout_context.rewards.score(self.row, answer.text, answer.tool_turns))
        except KeepsFailing as failure:
            return _failed(answer, "reward", failure)

    async def _score_together(self, answers: list[Answer]) -> list[Answer]:
        """Score a group in one call. If that keeps failing, it is made again without the answers that cause it."""
        rewards = self.rollout_context.rewards
        self._scored_releases.update(step for answer in answers for step, _ in answer.releases)
        places = [place for place, answer in enumerate(answers) if not answer.failure]
        if not places:
            return answers
        texts = [(answers[place].text, answers[place].tool_turns) for place in places]
        answers = list(answers)
        try:
            for place, scores in zip(places, await rewards.score_group(self.row, texts), strict=True):
                answers[place] = _scored(answers[place], scores)
        except KeepsFailing:
            failures = await rewards.failures_in(self.row, texts)
            if not any(failures):
                raise
            for place, failure in zip(places, failures, strict=True):
                if failure:
                    answers[place] = _failed(answers[place], "reward", failure)
            return await self._score_together(answers)
        return answers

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
        if reward_for(self._job, self.row.data_source).lower() not in SCORE_THE_REASONING:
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
