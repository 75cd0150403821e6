"""A conversation as texts in which the turns to learn are marked. The launch and the trainer both use this.

Few templates mark those themselves. So each turn follows the prompt that a sampler would get, and is what the model
would have to sample after it.
"""

import bisect
import functools
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from yeto.exchange.prompts import IMAGE_MARK
from yeto.tasks.chat.chat_form import PROBES, QUESTION, ChatForm, Schemas, after_question
from yeto.tasks.chat.messages import REASONING_KEYS, Message, assistant_calling
from yeto.tasks.chat.special_tokens import ControlTokens, any_of, defused
from yeto.tasks.chat.tool_parsers.form_finder import common_start
from yeto.tasks.chat.tool_parsers.forms import loosely

_THINKING_OPTIONS = ("enable_thinking", "thinking")
_IMAGE_MARK = re.compile(re.escape(IMAGE_MARK))


class Unreadable(Exception):
    """Why a row gives no sequence."""


class Render(Protocol):
    def __call__(self, messages: list[Message], tools: Schemas | None, *, asks: bool, **options: Any) -> str:
        """The template's text, with the generation prompt if it `asks`. Raises Unreadable."""


class Tokenizer(Protocol):
    """The `tokenizers` library's."""

    def encode(self, text: str, *, add_special_tokens: bool) -> Any: ...

    def decode(self, tokens: list[int], *, skip_special_tokens: bool) -> str: ...


@dataclass
class Lesson:
    text: str
    turns: list[tuple[int, int]]
    """Where those to learn begin and end."""
    images: int

    def marked(self) -> str:
        """With ⟦ and ⟧ around what is learned."""
        text = self.text
        for start, end in reversed(self.turns):
            text = f"{text[:start]}⟦{text[start:end]}⟧{text[end:]}"
        return text

    def tokenized(self, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
        """The lesson's tokens, and a 1 for each that is learned.

        A sampler's prompt is tokenized alone. So a token that would straddle a turn's start is cut there, unless the
        tokenizer then adds a space.
        """
        tokens, spans = self._encoded(tokenizer, [])
        ends = [end for _, end in spans]
        cuts = [
            start for start, _ in self.turns if spans[bisect.bisect_right(ends, start, hi=len(ends) - 1)][0] < start
        ]
        if cuts:
            cut_tokens, cut_spans = self._encoded(tokenizer, cuts)
            decode = functools.partial(tokenizer.decode, skip_special_tokens=False)
            if decode(cut_tokens) == decode(tokens):
                tokens, spans = cut_tokens, cut_spans
        is_in_turn = bytearray(len(self.text))
        for start, end in self.turns:
            is_in_turn[start:end] = b"\1" * (end - start)
        # A span may leave out a token's spaces, or be empty for a lone one.
        return tokens, [is_in_turn[max(end - 1, 0)] for _, end in spans]

    def _encoded(self, tokenizer: Tokenizer, cuts: list[int]) -> tuple[list[int], list[tuple[int, int]]]:
        tokens: list[int] = []
        spans: list[tuple[int, int]] = []
        for start, stop in itertools.pairwise([0, *cuts, len(self.text)]):
            piece = tokenizer.encode(self.text[start:stop], add_special_tokens=False)
            tokens += piece.ids
            spans += [(start + begin, start + end) for begin, end in piece.offsets]
        return tokens, spans


def learn_chat_form(render: Render) -> ChatForm:
    rendered = {}
    for name, probe in PROBES.items():
        rendered[name] = _or_none(functools.partial(render, probe.messages, probe.tools, asks=probe.asks))
    return ChatForm.learned_from(rendered)


def _or_none(render: Callable[[], str]) -> str | None:
    try:
        return render()
    except Unreadable:
        return None


def is_learned(messages: list[Message], number: int) -> bool:
    """Whether that message is a turn to learn. A greeting that nobody has prompted is none."""
    message = messages[number]
    return number > 0 and message["role"] == "assistant" and message.get("weight") != 0


class LessonWriter:
    """`ends` are the tokens that stop a sampler. A model that `sees` takes `<image>` for an image."""

    def __init__(self, render: Render, ends: Sequence[str], control: ControlTokens, *, sees: bool) -> None:
        self._render = render
        self._ends = list(ends)
        self._any_end = any_of(ends)
        self._control = control
        self._sees = sees
        self._form = learn_chat_form(render)
        self._closing = functools.cache(self._find_closing)

    def lessons(self, messages: list[Message], tools: Schemas | None, *, has_images: bool = False) -> list[Lesson]:
        """The texts in which each turn is learned once, after the prompt that a sampler would use.

        A new text begins where the template has rewritten an earlier turn, as by dropping its reasoning.
        """
        messages = self._control.as_text([self._without_end(message) for message in messages])
        if self._sees and not has_images:
            messages = [message | {"content": defused(message["content"], _IMAGE_MARK)} for message in messages]
        lessons: list[Lesson] = []
        for number, message in enumerate(messages):
            if not is_learned(messages, number):
                continue
            shown, shown_tools = self._form.shown(messages[: number + 1], tools)
            asked = self._render(shown[:-1], shown_tools, asks=True)
            turn = self._turn(asked, shown, shown_tools)
            start = len(asked) + _prefilled_length(turn, message.get("prefilled", ""))
            images = sum(told["content"].count(IMAGE_MARK) for told in messages[:number]) if has_images else 0
            goes_on = lessons and lessons[-1].images == images and asked.startswith(lessons[-1].text)
            earlier_turns = lessons.pop().turns if goes_on else []
            lessons.append(Lesson(asked + turn, [*earlier_turns, (start, len(asked + turn))], images))
        return lessons

    def _without_end(self, message: Message) -> Message:
        """An answer that was saved from a model may still end with its stop token. Within a turn, one stays text."""
        if message["role"] != "assistant":
            return message
        content = message["content"]
        for end in self._ends:
            if content.rstrip().endswith(end):
                content = content.rstrip().removesuffix(end)
        texts = {key: message[key] for key in REASONING_KEYS if message.get(key)} | {"content": content}
        return message | {key: defused(text, self._any_end) for key, text in texts.items()}

    def _turn(self, asked: str, shown: list[Message], tools: Schemas | None) -> str:
        """What a model would sample after `asked` to say the last message, with the token that ends it."""
        message = shown[-1]
        reasoning, content = self._form.divided(message)
        if reasoning and self._form.reasoning.is_closed_by(asked):
            raise Unreadable(f"it has reasoning, and the chat template's prompt leaves no room for any. {self._advice}")
        answered = self._render(shown, tools, asks=False)
        turn = answered[len(asked) :]
        is_open = self._form.reasoning.is_opened_by(asked)
        if not answered.startswith(asked) or not _holds(turn, reasoning):
            turn = self._composed(asked, message, tools)
        elif is_open and self._form.reasoning.end not in turn:
            turn = self._form.reasoning.closing + turn

        names = [call["function"]["name"] for call in message.get("tool_calls") or ()]
        for what, part in [("reasoning", reasoning), ("content", content), *(("`tool_calls`", name) for name in names)]:
            if not _holds(turn, part):
                beside = " beside a tool call" if names and part not in names else ""
                raise Unreadable(f"the chat template leaves out an assistant's {what}{beside}. Remove it from the row")
        return self._closed(turn, [reasoning, content, *names], calls=bool(names))

    def _composed(self, asked: str, message: Message, tools: Schemas | None) -> str:
        """Where a finished turn does not go on from its prompt, or has lost its reasoning.

        The turn is rendered alone, and gets its reasoning in the template's marks.
        """
        form = self._form.reasoning
        if not form.is_bracketed:
            return self._alone(message, tools)
        reasoning, content = self._form.divided(message)
        said = {key: message[key] for key in ("role", "tool_calls") if key in message} | {"content": content}
        body = self._alone(said, tools)
        before_end, end, after_end = body.partition(form.end)
        if end and before_end.strip() in ("", form.opening.strip()):  # the empty reasoning that some templates write
            body = after_end.lstrip("\n")
        if form.is_opened_by(asked):
            rest_of_opening = form.opening.removeprefix(asked[asked.rindex(form.opening.strip()) :])
            return (rest_of_opening if rest_of_opening.isspace() else "") + reasoning + form.closing + body
        return form.opening + reasoning + form.closing + body if reasoning else body

    def _alone(self, message: Message, tools: Schemas | None) -> str:
        """The message as the answer to a made-up question, from where the assistant's turn begins."""
        form = self._form.reasoning
        header = after_question(self._render([QUESTION], tools, asks=True))
        if form.is_bracketed:
            marks = rf"({re.escape(form.opening.strip())}\s*)?({re.escape(form.end)}\s*)?\Z"
            header = re.sub(marks, "", header)
        answered = after_question(self._render([QUESTION, message], tools, asks=False))
        written = re.match(rf"\s*{loosely(header)}", answered)  # some templates space the two differently
        return answered[written.end() :] if written else answered.removeprefix(common_start(header, answered))

    @functools.cached_property
    def _advice(self) -> str:
        for option in _THINKING_OPTIONS:
            options: dict[str, Any] = {option: True}
            asked = _or_none(functools.partial(self._render, [QUESTION], None, asks=True, **options))
            if asked and not self._form.reasoning.is_closed_by(asked):
                return f"Set `prompts.template_options: {{{option}: true}}`"
        return "Remove the reasoning, or use a model that reasons"

    def _closed(self, turn: str, parts: list[str], *, calls: bool) -> str:
        """Up to the token that ends it. What the template writes after that is not the model's to say."""
        last_part = max(turn.find(part.strip()) for part in parts)
        ends = [(turn.find(end, max(last_part, 0)), end) for end in self._ends]
        found = [position + len(end) for position, end in ends if position >= 0]
        return turn[: min(found)] if found else turn + self._closing(calls)

    def _find_closing(self, calls: bool) -> str:
        """Some templates, such as GLM's, end a turn only by the token that opens the next."""
        turn = assistant_calling([("tool", {})]) if calls else {"role": "assistant", "content": "b"}
        following = {"role": "tool", "name": "tool", "tool_call_id": "call00000"} if calls else {"role": "user"}
        chat = [{"role": "user", "content": "a"}, turn, following | {"content": "@@"}]
        before_next = self._render(chat, None, asks=False).rpartition("@@")[0]
        last_end = max(self._ends, key=before_next.rfind)
        return last_end if last_end in before_next else self._ends[0]


def _holds(turn: str, part: str) -> bool:
    """Templates trim what they write, and some change its line breaks."""
    return part.strip() in turn or "".join(part.split()) in "".join(turn.split())


def _prefilled_length(turn: str, prefilled: str) -> int:
    """How much of the turn the row's prompt has written already."""
    beginning = prefilled.strip()
    if beginning not in turn:
        raise Unreadable("its prompt ends with the start of an answer, which the chat template changes. Join the two")
    return turn.index(beginning) + len(beginning)
