"""An episode whose turns a harness asks for, through the gateway."""

import asyncio
import functools
from pathlib import Path

from yeto.config.secrets import masked
from yeto.exchange.samples import Answer
from yeto.sampler.rollouts.context import Refused
from yeto.sampler.rollouts.generation import tokens_until
from yeto.sampler.rollouts.tree import Branch, TurnTree
from yeto.sampler.rollouts.turn import SampledTurn
from yeto.tasks.chat.messages import Message
from yeto.tasks.data.cells import BadRow
from yeto.tasks.data.images import read_images
from yeto.tasks.gateway.protocol import ApiError, ChatRequest, Finish, Reply, ToolCall, Usage, too_long
from yeto.tasks.gateway.server import Draft
from yeto.tasks.harness.outcome import Ending
from yeto.tasks.harness.runner import Harness
from yeto.tasks.rewards.selection import has_reward
from yeto.tasks.workers.blame import KeepsFailing
from yeto.tasks.workers.process import CallFailed

_LAST_WORDS_S = 5
"""An agent that has had its last turn may still want to score it."""


class AgentEpisode:
    """The gateway's `Policy` for one answer."""

    def __init__(self, tree: TurnTree, harness: Harness) -> None:
        self.tree = tree
        self._task = tree.task
        self._harness = harness
        self._most_turns = self._task.limits.max_turns
        self._requests = 0
        self._digests: dict[str, str] = {}
        """By data URL. A client sends every image again with each request."""
        self._met_limit: str | None = None
        """`turns` or `context`, once a request has been refused for it."""
        self._is_truncated = False
        """Not by running out of time, or under rollout.mask_truncated an agent could escape a bad score by hanging."""
        self._incident: str | None = None
        self._stop: asyncio.Future[None] = asyncio.Future()
        self._scores: dict[str, float] | None = None

    async def play(self) -> None:
        """Raises KeepsFailing if the answer has made the harness fail, and CallFailed if it had no part in that."""
        images = [await asyncio.to_thread(self._task.node.read_image, digest) for digest in self._task.row.images]
        with self._harness.failures.counting():
            ending = await self._harness.play(self._task.row, images, self, self._stop)
            self._incident = self._incident_of(ending)
            self._scores = ending.scores
            has_turns = bool(self._trained_turns())
            failure = self._failure(ending) if ending.scores is None or not has_turns else None
            self._harness.meter.add(ending.own_s, has_failed=bool(failure) or not has_turns)
            if not has_turns:
                raise failure or CallFailed("it ended without asking the gateway for a turn")
            if failure:
                raise KeepsFailing(failure)

    def _ran_out_of_time(self, ending: Ending) -> bool:
        return ending.was_stopped and not self._stop.done()

    def _incident_of(self, ending: Ending) -> str | None:
        causes = []
        if self._ran_out_of_time(ending):
            causes.append("the harness ran out of time")
        elif ending.failure and not self._met_limit:
            causes.append(f"the harness failed: {CallFailed(**ending.failure)}")
        if ending.no_reward:
            causes.append(ending.no_reward)
        return "; ".join(causes) or None

    def _failure(self, ending: Ending) -> CallFailed | None:
        """Why an episode without a score cannot go to the job's reward."""
        can_be_scored = has_reward(self._task.job, self._task.row.data_source) and self._trained_turns()
        if ending.was_stopped or self._met_limit:  # most agents raise when they are refused
            cause = f"it ran out of {'time' if self._ran_out_of_time(ending) else self._met_limit}, and gave no score"
            return None if can_be_scored else CallFailed(cause, was_cut_off=True)
        if ending.failure:
            return CallFailed(**ending.failure)
        if can_be_scored or not self._trained_turns():
            return None
        remedy = "Return a number" if self._harness.config.function else "Write a number to the file YETO_RESULT"
        return CallFailed(f"it gave no score, and the job has no `reward`. {remedy}, or add one")

    def _trained_turns(self) -> list[SampledTurn]:
        return [turn for turn in self.tree.turns if not turn.speaker]

    async def count(self, request: ChatRequest) -> int:
        return (await self._branch_for(request)).prompt.length

    async def answer(self, request: ChatRequest) -> Draft:
        self._require_a_turn()
        branch = await self._branch_for(request)
        if not self.tree.has_room(branch.prompt):
            self._met_limit = "context"
            self._is_truncated = True
            raise too_long(branch.prompt.length, self.tree.longest_sequence(branch.prompt))
        try:
            turn = await self.tree.sample(branch, most_tokens=request.max_tokens, stop=request.stop, is_literal=True)
        except Refused as refusal:
            raise ApiError(str(refusal)) from None
        reply = await self._reply(request, turn)
        return Draft(reply, functools.partial(self._record, branch, turn, reply))

    def _require_a_turn(self) -> None:
        self._requests += 1
        if self._requests <= self._most_turns:
            return
        if self._requests == self._most_turns + 1:
            asyncio.get_running_loop().call_later(_LAST_WORDS_S, self._stop.set_result, None)
        self._met_limit = "turns"
        self._is_truncated = True
        raise ApiError(f"The episode has had its {self._most_turns} turns.", code="max_turns_exceeded")

    async def _branch_for(self, request: ChatRequest) -> Branch:
        # An agent may show the model its own variables, and all that the model sees is stored.
        messages = []
        for message in request.messages:
            content = masked(message["content"])
            if content is not message["content"]:
                message = message | {"content": content}
            messages.append(await self._with_digests(message) if "images" in message else message)
        speaker = request.model if request.model in self._harness.config.untrained_models else ""
        try:
            return await self.tree.branch_for(messages, request.tools, speaker)
        except Refused as refusal:
            raise ApiError(str(refusal)) from None

    async def _with_digests(self, message: Message) -> Message:
        for url in message["images"]:
            if url not in self._digests:
                try:
                    [image] = await asyncio.to_thread(read_images, url, Path())
                except BadRow as cause:
                    raise ApiError(str(cause)) from None
                self._digests[url] = self.tree.add_image(image)
        return message | {"images": [self._digests[url] for url in message["images"]]}

    async def _reply(self, request: ChatRequest, turn: SampledTurn) -> Reply:
        text = turn.text
        calls = [ToolCall(call_id, call.name, call.arguments) for call_id, call in text.calls.items() if call.name]
        stop_string = min((stop for stop in request.stop if stop in text.whole), key=text.whole.index, default=None)
        finish: Finish = "stop"
        if turn.sampled.finish_reason == "length":
            finish = "length"
        elif calls:
            finish = "calls"
        elif stop_string:
            finish = "stop_string"
        # The APIs leave the string out. The model's tokens keep it.
        content = text.content.partition(stop_string)[0] if stop_string else text.content
        reasoning_tokens = await self._reasoning_tokens(turn) if text.reasoning else 0
        usage = Usage(turn.prompt.length, turn.sampled.cached_tokens, len(turn.sampled.tokens), reasoning_tokens)
        return Reply(content, text.reasoning, calls, finish, usage, stop_string if finish == "stop_string" else None)

    async def _reasoning_tokens(self, turn: SampledTurn) -> int:
        """The turn's tokens up to the end of its reasoning."""
        prompter = self._task.node.prompter
        tokens = turn.sampled.tokens
        if prompter.reasoning_end_token is not None and prompter.reasoning_end_token in tokens:
            return tokens.index(prompter.reasoning_end_token) + 1
        end = (await self._task.ask_engine(lambda engine, _: prompter.chat_form(engine))).reasoning.end
        if end not in turn.text.whole:
            return len(tokens)
        count = await tokens_until(self._task, tokens, [end])
        if await self._task.decode(tokens[count - 1 : count]) == end:
            prompter.reasoning_end_token = tokens[count - 1]
        return count

    def _record(self, branch: Branch, turn: SampledTurn, reply: Reply) -> None:
        self.tree.record(branch, turn, reply.message())
        self._is_truncated = self._requests > self._most_turns or self.tree.is_full(turn)  # a summary can make room

    async def finished_answer(self) -> Answer:
        """The answer with every turn that the agent got. Its text is the last turn's."""
        turns = self._trained_turns()
        scores = dict(self._scores or {})
        rewards = [scores.pop("score")] if scores else []
        opening = self.tree.opening(turns[0]) if turns else None
        return await self.tree.answer(
            self._harness.config.untrained_models,
            reward=sum(rewards),
            turn_rewards=rewards,
            has_harness_score=bool(rewards),
            extras=scores,
            incident=self._incident,
            text=turns[-1].plain_text if turns else "",
            truncated=self._is_truncated,
            opening=None if opening == self._task.row.messages else opening,
        )
