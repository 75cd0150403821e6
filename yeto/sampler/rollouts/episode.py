"""One answer in an environment: the model's turns, and what they are answered with."""

import asyncio
from collections import Counter

from yeto.exchange.samples import Answer
from yeto.sampler.rollouts.chat import Chat, Turn
from yeto.sampler.rollouts.episode_sequence import EpisodeSequence
from yeto.sampler.rollouts.generation import Dropped, Generation, PartialAnswer
from yeto.sampler.rollouts.image_prompt import ImagePrompt
from yeto.sampler.rollouts.prompts import Messages, Schemas
from yeto.tasks.chat.tool_parsers.forms import Call, CallForm, HermesForm
from yeto.tasks.chat.tool_parsers.values import typed_arguments
from yeto.tasks.environments.observation import Observation
from yeto.tasks.environments.replay import Session
from yeto.tasks.tools import EnvironmentTools


class Episode:
    """One answer's episode.

    `start` has its row, and asks the engine. The methods are in the order in which they run.
    """

    def __init__(self, start: Generation, index: int) -> None:
        self._start = start
        self._index = index
        self._context = start.rollout_context
        self._job = self._context.job
        self._prompter = self._context.prompter
        self._chat = Chat(start.row, self._job.prompts.system)
        self._sequences: list[EpisodeSequence] = []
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

    @property
    def release_digest(self) -> str:
        return self._sequences[-1].release_digest

    @property
    def releases(self) -> list[int]:
        """The steps of the releases that have sampled the episode so far."""
        return [step for sequence in self._sequences for step, _ in sequence.partial.releases]

    async def play(self, session: Session) -> float:
        """Play to the end, and return the reward."""
        observation = await session.reset()
        self._observe(observation)
        self._opening = [{"role": message["role"], "content": message["content"]} for message in self._chat.messages]
        self._texts.clear()
        while not observation.done:
            observation = await self._go_on(session)
            self._observe(observation)
        self._untrained = observation.untrained
        return sum(self._rewards)

    def _observe(self, observation: Observation) -> None:
        self._metrics |= observation.metrics
        if observation.done:
            return
        self._speaker = observation.speaker
        self._chat.add(observation.messages, rewrites=observation.rewrites)
        if observation.tools is not None:
            self._tools = observation.tools
            self._method_tools = observation.method_tools
        roles = [message["role"] for message in observation.messages]
        news = observation.messages[len(roles) - roles[::-1].index("assistant") if "assistant" in roles else 0 :]
        self._texts += [(self._speaker, f"[{message['role']}] {message['content']}") for message in news]

    async def _go_on(self, session: Session) -> Observation:
        """Sample one turn of the model's, and return what answers it."""
        has_turn = self._turns[self._speaker] < self._job.tools.max_turns and not self._is_truncated
        sequence = await self._sequence_for_next_turn() if has_turn else None
        if sequence is None:
            self._is_truncated = self._is_truncated or has_turn
            return self._note_reward(await session.finish(), is_step=False)

        turn = await self._read_turn(await sequence.take_turn())
        self._turns[self._speaker] += 1
        self._is_truncated = sequence.partial.finish_reason == "length" and sequence.is_full
        self._texts.append((self._speaker, turn.text))
        self._spoken = len(self._texts)
        self._chat.add_turn(turn)

        own_calls = {call_id: call for call_id, call in turn.calls.items() if self._is_ours(call)}
        results = await self._run_tools(session, own_calls)
        other_calls = [call_id for call_id in turn.calls if call_id not in own_calls]
        if results and not other_calls:
            return Observation(messages=results, speaker=self._speaker)
        self._chat.add(results, rewrites=False)
        return self._note_reward(await session.step(turn.message(other_calls)), is_step=True)

    def _note_reward(self, observation: Observation, *, is_step: bool) -> Observation:
        if is_step or observation.reward:
            self._rewards.append(observation.reward)
        return observation

    async def _sequence_for_next_turn(self) -> EpisodeSequence | None:
        """The speaker's last sequence if the chat goes on from it, or else a new one. None if no room is left."""
        ask = self._start.ask_engine
        if not self._chat.messages:
            raise Dropped("it has no prompt, and its environment gave no first messages")
        control = await ask(lambda _, release: self._prompter.control_tokens(release.folder))
        messages, images = self._chat.for_prompt(control)
        if images:  # the trainer takes images only in a sequence's prompt
            image_prompt = await self._image_prompt(messages, images)
            prompt = await ask(lambda engine, _: image_prompt.tokenized(engine))
            return self._new_sequence(prompt, image_prompt, images)

        prompt = await ask(lambda engine, _: self._prompter.prompt(engine, messages, self._tools))
        last = next((sequence for sequence in reversed(self._sequences) if sequence.speaker == self._speaker), None)
        told = await last.way_to(prompt) if last and not last.images else None
        if last is None or told is None:
            return self._new_sequence(prompt, None, [])
        return last if last.tell(told) else None

    async def _image_prompt(self, messages: Messages, digests: list[str]) -> ImagePrompt:
        images = [
            self._chat.new_images.get(digest) or await asyncio.to_thread(self._context.read_image, digest)
            for digest in digests
        ]
        chat = await self._start.ask_engine(lambda engine, _: self._prompter.chat(engine, messages, self._tools))
        return ImagePrompt(chat, images)

    def _new_sequence(
        self, prompt: list[int], image_prompt: ImagePrompt | None, images: list[str]
    ) -> EpisodeSequence | None:
        start = self._start
        requests = max((sequence.partial.requests for sequence in self._sequences), default=0)  # they give the seeds
        sequence = EpisodeSequence(
            self._context,
            start.row,
            start.sampling,
            start.number,
            start.oldest_step,
            partial=PartialAnswer(self._index, requests=requests),
            speaker=self._speaker,
            images=images,
        )
        if not sequence.begin(prompt, image_prompt, is_first=not self._sequences):
            return None
        self._sequences.append(sequence)
        return sequence

    async def _read_turn(self, text: str) -> Turn:
        ask = self._start.ask_engine
        chat = await ask(lambda engine, _: self._prompter.chat_form(engine))
        schemas = {tool["function"]["name"]: tool for tool in (*self._prompter.schemas, *self._tools)}
        # With no tool on offer, the environment's own prompt has asked for any calls.
        form: CallForm = await ask(lambda engine, _: self._prompter.call_form(engine)) if schemas else HermesForm()
        _, said = chat.reasoning.divide(text, begins_inside=chat.opens_reasoning)
        calls: dict[str, Call] = {}
        for call in form.parse(said):
            arguments = typed_arguments(call, schemas.get(call.name or "", {}))
            if call.name or schemas:
                calls[f"call{self._turns.total():03d}{len(calls):02d}"] = Call(call.name, arguments)
        return Turn.read(text, chat, form, calls)

    def _is_ours(self, call: Call) -> bool:
        """Whether yeto answers the call, as it does a function's or one that nobody could. Others go to `step`."""
        if call.name is None or call.name in self._method_tools or self._prompter.tool_runner.offers(call.name):
            return True
        takes_calls = len(self._tools) > len(self._method_tools)
        return not takes_calls and bool(self._method_tools or self._prompter.schemas)

    async def _run_tools(self, session: Session, calls: dict[str, Call]) -> Messages:
        """Run the calls that yeto answers, and return a message with each result."""
        tools = EnvironmentTools([tool["function"]["name"] for tool in self._tools], self._method_tools, session.use)
        outputs = await self._prompter.tool_runner.run(list(calls.values()), self._start.row, environment=tools)
        return [
            {"role": "tool", "content": output, "tool_call_id": call_id}
            for call_id, output in zip(calls, outputs, strict=True)
        ]

    async def answer(self) -> Answer:
        """The answer with all that was played, even if the environment failed on the last turn."""
        untrained = self._untrained
        sequences = [await sequence.stored() for sequence in self._sequences if sequence.speaker not in untrained]
        if not sequences:
            raise Dropped("its episode ended before the model had a turn")
        prompts = [sequence.prompt for sequence in sequences if sequence.prompt]
        for digest in {digest for prompt in prompts for digest in prompt.images} & self._chat.new_images.keys():
            await asyncio.to_thread(self._context.write_image, self._chat.new_images[digest])
        return Answer(
            **dict(sequences[0]),
            later_sequences=sequences[1:],
            reward=sum(self._rewards),
            turn_rewards=self._rewards,
            text="\n".join(text for speaker, text in self._texts[: self._spoken] if speaker not in untrained),
            truncated=self._is_truncated,
            extras=self._metrics,
            tool_turns=sum(count for speaker, count in self._turns.items() if speaker not in untrained) - 1,
            opening=None if self._opening == self._start.row.messages else self._opening,
        )
