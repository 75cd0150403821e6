"""From one prompt to one group of scored answers."""

import time
from collections.abc import Awaitable, Iterable, Sequence

from yeto.exchange.prompts import Row
from yeto.exchange.samples import Answer, Group, OwnPrompt, TokenSequence
from yeto.sampler.rollouts.agent_episode import AgentEpisode
from yeto.sampler.rollouts.context import Dropped, RolloutContext, RowTask, Sampling
from yeto.sampler.rollouts.episode import Episode, ToolEpisode
from yeto.sampler.rollouts.single_turn import SingleTurn
from yeto.sampler.rollouts.tree import TurnTree
from yeto.sandbox.spec import SandboxFault
from yeto.tasks.concurrent_calls import all_results
from yeto.tasks.environments.replay import Session
from yeto.tasks.rewards.built_in import SCORE_THE_REASONING
from yeto.tasks.rewards.selection import has_reward, rewards_for
from yeto.tasks.workers.blame import KeepsFailing
from yeto.tasks.workers.process import CallFailed


def _scored(answer: Answer, scores: dict[str, float]) -> Answer:
    """Add the reward's scores to the answer, on top of its environment's reward."""
    extras = {name: value for name, value in scores.items() if name != "score"}
    return answer.model_copy(update={"reward": answer.reward + scores["score"], "extras": answer.extras | extras})


def _needs_reward(answer: Answer) -> bool:
    return not answer.failure and not answer.has_harness_score


def _failed(answer: Answer, what: str, failure: KeepsFailing) -> Answer:
    """Mark the answer. It gets its reward once those of its group are known."""
    return answer.model_copy(update={"failure": f"the {what} failed: {failure}", "extras": {}, "incident": None})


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


class Rollout:
    """One prompt's way to a group. The methods stand in the order in which they run."""

    def __init__(self, node: RolloutContext, row: Row, sampling: Sampling, number: int, oldest_step: int) -> None:
        self._task = RowTask(node, row, sampling, number, oldest_step)
        self._trees: dict[int, TurnTree] = {}
        """By answer, the tokens of its episode."""
        self._release_digest = ""

    async def group(self, row_number: int) -> Group:
        """Sample and score the prompt's answers. A prompt that fails gives an empty group, with the reason."""
        task = self._task
        started = time.monotonic()
        has_turns = task.job.plays(task.row.data_source) or task.job.tools.functions
        try:
            prompt, answers = await (self._play_episodes() if has_turns else self._answer_prompt())
        except Dropped as reason:
            dropped = f"row {row_number + 1}: {reason}"
            return Group(prompt=task.number, row=row_number, dropped=dropped, drop_kind=reason.kind)
        clocks = [task.engine_clock, *(tree.task.engine_clock for tree in self._trees.values())]
        asked = task.affinity.prompt_tokens.take()
        return Group(
            prompt=task.number,
            row=row_number,
            prompt_tokens=prompt.tokens,
            images=prompt.images,
            answers=with_failure_reward(answers, task.job.rollout.failure_reward, answers),
            release_digest=self._release_digest,
            prompt_routes=prompt.routes,
            latency_s=time.monotonic() - started,
            engine_s=max(clock.seconds for clock in clocks),
            input_tokens=asked.input,
            cached_tokens=asked.cached,
        )

    async def _answer_prompt(self) -> tuple[OwnPrompt, list[Answer]]:
        turn = await SingleTurn.begin(self._task)
        answers = await self._finish_and_score(self._with_opening(turn.answer(partial)) for partial in turn.partials)
        self._release_digest = turn.generation.release_digest
        return turn.prompt, answers

    async def _with_opening(self, finishing: Awaitable[Answer]) -> Answer:
        """Add the `<think>` that a template may have written for the model. Other rewards get the text as verl's do."""
        answer = await finishing
        task = self._task
        if not any(name.lower() in SCORE_THE_REASONING for name in rewards_for(task.job, task.row.data_source)):
            return answer
        is_open = await task.ask_engine(lambda engine, _: task.node.prompter.opens_reasoning(engine))
        return answer.model_copy(update={"text": "<think>" + answer.text}) if is_open else answer

    async def _play_episodes(self) -> tuple[OwnPrompt, list[Answer]]:
        answers = await self._finish_and_score(self._play(index) for index in range(self._task.sampling.answers))
        self._release_digest = self._trees[0].release_digest
        prompt = answers[0].prompt
        assert prompt
        return prompt, [_behind(prompt, answer) for answer in answers]

    def _play(self, index: int) -> Awaitable[Answer]:
        if self._task.job.harness:
            return self._play_with_harness(index)
        if self._task.job.environment_for(self._task.row.data_source):
            return self._play_in_environment(index)
        return self._with_opening(ToolEpisode(self._new_tree(index)).play_out())

    def _new_tree(self, index: int, *, keeps_reasoning: bool = True) -> TurnTree:
        self._trees[index] = TurnTree(self._task.for_episode(), index, keeps_reasoning=keeps_reasoning)
        return self._trees[index]

    async def _play_with_harness(self, index: int) -> Answer:
        assert self._task.node.harness
        episode = AgentEpisode(self._new_tree(index), self._task.node.harness)
        try:
            await episode.play()
        except KeepsFailing as failure:
            return _failed(await episode.finished_answer(), "harness", failure)
        except CallFailed as failure:
            raise Dropped(f"the harness failed: {failure}", "harness") from None
        except SandboxFault as fault:
            raise Dropped(f"the sandbox failed: {fault}", "sandbox") from None
        return await episode.finished_answer()

    async def _play_in_environment(self, index: int) -> Answer:
        assert self._task.node.environments
        plays: list[Episode] = []

        async def play_once(session: Session) -> float:
            # Many clients just never send reasoning back. An environment that leaves it out means to.
            plays.append(Episode(self._new_tree(index, keeps_reasoning=False)))
            return await plays[-1].play(session)

        try:
            await self._task.node.environments.play(self._task.row, play_once)
        except KeepsFailing as failure:
            return _failed(await plays[-1].finished_answer(), "environment", failure)
        except CallFailed as failure:
            raise Dropped(f"the environment failed: {failure}", "environment") from None
        return await plays[-1].finished_answer()

    async def _finish_and_score(self, unscored: Iterable[Awaitable[Answer]]) -> list[Answer]:
        """Finish and score the answers, each as soon as it ends, unless the reward takes the whole group."""
        rewards = self._task.node.rewards
        if not has_reward(self._task.job, self._task.row.data_source):
            return await self._finish_all(unscored)

        async def finish_and_score(finishing: Awaitable[Answer]) -> Answer:
            return await self._score(await finishing)

        try:
            if await rewards.takes_groups(self._task.row):
                return await self._score_together(await self._finish_all(unscored))
            return await self._finish_all(map(finish_and_score, unscored))
        except CallFailed as failure:
            raise Dropped(f"the reward failed: {failure}", "reward") from None

    async def _score(self, answer: Answer) -> Answer:
        if not _needs_reward(answer):
            return answer
        try:
            return _scored(answer, await self._task.node.rewards.score(self._task.row, answer))
        except KeepsFailing as failure:
            return _failed(answer, "reward", failure)

    async def _score_together(self, answers: list[Answer]) -> list[Answer]:
        """Score a group in one call. If that keeps failing, it is made again without the answers that cause it."""
        rewards = self._task.node.rewards
        places = [place for place, answer in enumerate(answers) if _needs_reward(answer)]
        if not places:
            return answers
        unscored = [answers[place] for place in places]
        answers = list(answers)
        try:
            for place, scores in zip(places, await rewards.score_group(self._task.row, unscored), strict=True):
                answers[place] = _scored(answers[place], scores)
        except KeepsFailing:
            failures = await rewards.failures_in(self._task.row, unscored)
            if not any(failures):
                raise
            for place, failure in zip(places, failures, strict=True):
                if failure:
                    answers[place] = _failed(answers[place], "reward", failure)
            return await self._score_together(answers)
        return answers

    async def _finish_all(self, work: Iterable[Awaitable[Answer]]) -> list[Answer]:
        return await all_results(work, Dropped | CallFailed)
