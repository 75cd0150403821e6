"""An episode whose turns yeto drives: the model's turns, and what tools or an environment answer."""

import base64
from collections import Counter

from yeto.exchange.samples import Answer
from yeto.sampler.rollouts.chat import with_row_images
from yeto.sampler.rollouts.context import Dropped
from yeto.sampler.rollouts.prompts import Messages, Schemas
from yeto.sampler.rollouts.tree import TurnTree
from yeto.sampler.rollouts.turn import SampledTurn
from yeto.tasks.chat.chat_form import as_responses
from yeto.tasks.chat.messages import Message
from yeto.tasks.chat.tool_parsers.forms import Call
from yeto.tasks.environments.observation import Observation
from yeto.tasks.environments.replay import Session
from yeto.tasks.tools import EnvironmentTools


class Episode:
    """One answer in an environment. The methods stand in the order in which they run."""

    def __init__(self, tree: TurnTree) -> None:
        self.tree = tree
        self._task = tree.task
        self._prompter = tree.task.node.prompter
        self._messages: Messages = list(tree.task.row.messages)
        self._tools: Schemas = []
        self._method_tools: list[str] = []
        self._speaker = ""
        self._turns = Counter[str]()
        """By speaker."""
        self._texts: list[tuple[str, str]] = []
        """What each speaker said and was told."""
        self._spoken = 0
        """The number of texts that lead up to the model's last turn, with which the answer's text ends."""
        self._rewards: list[float] = []
        self._metrics: dict[str, float] = {}
        self._is_truncated = False
        self._opening: Messages = []
        self._untrained: list[str] = []
        self._incident: str | None = None

    async def play(self, session: Session) -> float:
        """Play to the end, and return the reward."""
        observation = await session.reset()
        self._observe(observation)
        self._opening = [{"role": message["role"], "content": message["content"]} for message in self._messages]
        self._texts.clear()
        while not observation.done:
            observation = await self._go_on(session)
            self._observe(observation)
        self._untrained = observation.untrained
        self._incident = observation.incident
        return sum(self._rewards)

    def _observe(self, observation: Observation) -> None:
        self._metrics |= observation.metrics
        if observation.done:
            return
        self._speaker = observation.speaker
        messages = observation.messages
        if observation.rewrites:
            system = self._task.job.prompts.system
            lacks_system = system and messages and messages[0]["role"] != "system"
            self._messages = [{"role": "system", "content": system}] if lacks_system else []
        self._messages += map(self._with_digests, messages)
        if observation.tools is not None:
            self._tools = observation.tools
            self._method_tools = observation.method_tools
        roles = [message["role"] for message in messages]
        news = messages[len(roles) - roles[::-1].index("assistant") if "assistant" in roles else 0 :]
        self._texts += [(self._speaker, self._text_of_message(message)) for message in news]

    def _with_digests(self, message: Message) -> Message:
        if "images" not in message:
            return message
        return message | {"images": [self.tree.add_image(base64.b64decode(image)) for image in message["images"]]}

    async def _go_on(self, session: Session) -> Observation:
        """Sample one turn of the model's, and return what answers it."""
        turn = await self._take_turn() if self._has_turn() else None
        if turn is None:
            return self._note_reward(await session.finish(), is_step=False)
        own_calls = {call_id: call for call_id, call in turn.text.calls.items() if self._is_ours(call)}
        outputs = await self._run_tools(session, list(own_calls.values())) if own_calls else []
        results: Messages = [
            {"role": "tool", "content": output, "tool_call_id": call_id}
            for call_id, output in zip(own_calls, outputs, strict=False)
        ]
        other_calls = [call_id for call_id in turn.text.calls if call_id not in own_calls]
        if results and not other_calls:
            return Observation(messages=results, speaker=self._speaker)
        self._messages += results
        counts = {"prompt_tokens": turn.prompt.length, "new_tokens": len(turn.sampled.tokens)}
        message = turn.text.message(other_calls) | counts | {"is_cut": turn.sampled.finish_reason == "length"}
        return self._note_reward(await session.step(message), is_step=True)

    def _has_turn(self) -> bool:
        return self._turns[self._speaker] < self._task.limits.max_turns and not self._is_truncated

    async def _take_turn(self) -> SampledTurn | None:
        """None if no room is left."""
        if not self._messages:
            raise Dropped("it has no prompt, and its environment gave no first messages")
        messages = with_row_images(self._messages, self._task.row.images)
        branch = await self.tree.branch_for(messages, self._prompter.schemas + self._tools, self._speaker)
        if not self.tree.has_room(branch.prompt):
            self._is_truncated = True
            return None
        turn = await self.tree.sample(branch)
        self._messages.append(turn.text.message())
        self.tree.record(branch, turn, self._messages[-1])
        self._turns[self._speaker] += 1
        self._is_truncated = self.tree.is_full(turn)
        self._texts.append((self._speaker, self._text_of_turn(turn)))
        self._spoken = len(self._texts)
        return turn

    def _is_ours(self, call: Call) -> bool:
        """Whether yeto answers the call, as it does a function's or one that nobody could. Others go to `step`."""
        if call.name is None or call.name in self._method_tools or self._prompter.tool_runner.offers(call.name):
            return True
        takes_calls = len(self._tools) > len(self._method_tools)
        return not takes_calls and bool(self._method_tools or self._prompter.schemas)

    async def _run_tools(self, session: Session, calls: list[Call]) -> list[str]:
        tools = EnvironmentTools([tool["function"]["name"] for tool in self._tools], self._method_tools, session.use)
        return await self._prompter.tool_runner.run(calls, self._task.row, environment=tools)

    def _note_reward(self, observation: Observation, *, is_step: bool) -> Observation:
        if is_step or observation.reward:
            self._rewards.append(observation.reward)
        if self.tree.turns:
            self.tree.turns[-1].reward += observation.reward
        return observation

    def _text_of_turn(self, turn: SampledTurn) -> str:
        return turn.text.whole

    def _text_of_message(self, message: Message) -> str:
        return f"[{message['role']}] {message['content']}"

    async def finished_answer(self) -> Answer:
        """The answer with all that was played, even if the environment failed on the last turn."""
        return await self.tree.answer(
            self._untrained,
            reward=sum(self._rewards),
            turn_rewards=self._rewards,
            text="\n".join(text for speaker, text in self._texts[: self._spoken] if speaker not in self._untrained),
            truncated=self._is_truncated,
            extras=self._metrics,
            incident=self._incident,
            opening=None if self._opening == self._task.row.messages else self._opening,
        )


class _NoEnvironment:
    """The session of an answer that has only tools. A turn without calls ends it."""

    async def reset(self) -> Observation:
        return Observation()

    async def step(self, message: Message) -> Observation:
        return Observation(done=True)

    async def use(self, name: str, arguments: dict[str, object]) -> str:
        raise LookupError(name)

    async def finish(self) -> Observation:
        return Observation(done=True)


class ToolEpisode(Episode):
    """One answer with tools.functions alone. tools.max_turns counts its rounds of calls, and a last turn follows."""

    async def play_out(self) -> Answer:
        await self.play(_NoEnvironment())
        return (await self.finished_answer()).model_copy(update={"turn_rewards": [], "opening": None})

    def _has_turn(self) -> bool:
        return len(self.tree.turns) <= self._task.limits.max_turns and not self._is_truncated

    def _is_ours(self, call: Call) -> bool:
        return self._has_turn()

    async def _run_tools(self, session: Session, calls: list[Call]) -> list[str]:
        markers = await self._task.ask_engine(lambda _, release: self._prompter.markers(release.folder))
        return await self._prompter.tool_runner.run(calls, self._task.row, markers)

    def _text_of_turn(self, turn: SampledTurn) -> str:
        return turn.plain_text

    def _text_of_message(self, message: Message) -> str:
        return as_responses([message["content"]])
