"""What a chat template can write, learned from a few made-up chats, and messages put in the form that it takes.

The launch, the trainer and the samplers all go through this, so they give a model the same prompt.
"""

import dataclasses
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from yeto.tasks.chat.messages import REASONING_KEYS, Message, assistant_calling, reasoning_of
from yeto.tasks.chat.reasoning import KNOWN_FORMS, TAG, ReasoningForm
from yeto.tasks.chat.special_tokens import any_of, defused
from yeto.tasks.chat.tool_parsers.form_finder import PROBE_TOOLS, common_start

Schemas = list[dict[str, Any]]
QUESTION: Message = {"role": "user", "content": "Qmark"}
_SAID, _THOUGHT, _RULE, _TOOL = "Cmark", "Rmark", "Smark", "yeto_called"
_CALL_OPENING = "<tool_call>"
_HOW_TO_CALL = 'To call one, write <tool_call>{"name": NAME, "arguments": {...}}</tool_call>'


class SampleChat(NamedTuple):
    messages: list[Message]
    tools: Schemas | None = None
    asks: bool = False
    """Whether the generation prompt follows."""


def _with_reasoning(message: Message, reasoning: str) -> Message:
    """Under every name, since templates and engines each read their own."""
    return message | dict.fromkeys(REASONING_KEYS, reasoning)


_ANSWER: Message = {"role": "assistant", "content": _SAID}
_CALLING = assistant_calling([(_TOOL, {"Akey": "Bvalue"})])
PROBES = {
    "asked": SampleChat([QUESTION], asks=True),
    "offered": SampleChat([QUESTION], PROBE_TOOLS, asks=True),
    "system": SampleChat([{"role": "system", "content": _RULE}, QUESTION], asks=True),
    "plain": SampleChat([QUESTION, _ANSWER]),
    "asked again": SampleChat([QUESTION, _ANSWER, {"role": "user", "content": "Again"}], asks=True),
    "thought": SampleChat([QUESTION, _with_reasoning(_ANSWER, _THOUGHT)]),
    "call": SampleChat([QUESTION, _CALLING], PROBE_TOOLS),
    "thought and call": SampleChat([QUESTION, _with_reasoning(_CALLING, _THOUGHT)], PROBE_TOOLS),
    "content and call": SampleChat([QUESTION, _with_reasoning(_CALLING | _ANSWER, _THOUGHT)], PROBE_TOOLS),
    **{
        form.opening: SampleChat([QUESTION, _ANSWER | {"content": form.opening + _THOUGHT + form.closing + _SAID}])
        for form in KNOWN_FORMS
    },
}


def after_question(text: str) -> str:
    return text.partition(QUESTION["content"])[2]


def _reasoning_form(texts: Mapping[str, str]) -> ReasoningForm:
    """`texts` has what follows the question in each probe."""
    before_content, _, after_content = texts["plain"].partition(_SAID)
    trailer = TAG.match(after_content)
    content_end = trailer[0] if trailer else ""
    before, thought, after = texts["thought"].partition(_THOUGHT)
    if not thought or _SAID not in after:
        stripped = (form for form in KNOWN_FORMS if texts[form.opening] and _THOUGHT not in texts[form.opening])
        return dataclasses.replace(next(stripped, ReasoningForm()), content_end=content_end)

    form = ReasoningForm(closing=after.partition(_SAID)[0], content_end=content_end)
    tags = list(TAG.finditer(before))
    opening = before.removeprefix(common_start(before, texts["asked"]))
    if tags and (form.is_bracketed or not opening.strip()):
        opening = before[tags[-1].start() :]
    if not opening.strip() or not form.end:  # nothing would tell the reasoning from the content
        return ReasoningForm(content_end=content_end)
    plain_opening = "" if form.is_bracketed else before_content.removeprefix(texts["asked"])
    return dataclasses.replace(form, opening=opening, plain_opening=plain_opening)


def _header(asked: str, reasoning: ReasoningForm) -> str:
    """The generation prompt from its last tag on, unless that tag is one of the reasoning's."""
    tags = list(TAG.finditer(asked))
    if not tags or tags[-1][0] in reasoning.opening + reasoning.closing:
        return ""
    return asked[tags[-1].start() :]


@dataclass(frozen=True)
class ChatForm:
    takes_tools: bool
    """Whether it writes the tools' schemas."""
    writes_calls: bool
    explains_calls: bool
    """Whether the model knows a form for its calls that yeto can read, without being told."""
    has_system: bool
    takes_reasoning: bool
    """Whether it reads a message's reasoning from a field. Otherwise the reasoning stays in the content."""
    takes_one_text_with_calls: bool
    """As gpt-oss's, which refuses a turn that has reasoning, content and calls."""
    reasoning: ReasoningForm
    opens_reasoning: bool
    """Whether its prompt begins the model's reasoning."""
    turn_marks: re.Pattern[str]
    """The tags with which it begins and ends turns. An answer may hold any other, such as those around a box."""
    call_marks: tuple[str, ...]
    """The tags that it writes before a turn's first call."""

    @classmethod
    def learned_from(cls, rendered: Mapping[str, str | None]) -> "ChatForm":
        """`rendered` has the text of each of PROBES, or None where the template refuses it."""
        whole = {name: text or "" for name, text in rendered.items()}
        texts = {name: after_question(text) for name, text in whole.items()}
        takes_tools = whole["offered"] not in ("", whole["asked"])
        writes_calls = "Bvalue" in texts["call"]
        reasoning = _reasoning_form(texts)
        reasoning = dataclasses.replace(reasoning, header=_header(texts["asked"], reasoning))
        between_turns = dict.fromkeys(TAG.findall(texts["plain"] + texts["asked again"]))
        brackets = reasoning.opening + reasoning.closing if reasoning.is_bracketed else ""
        return cls(
            takes_tools=takes_tools,
            writes_calls=writes_calls,
            explains_calls=writes_calls or _CALL_OPENING in whole["offered"],
            has_system=_RULE in whole["system"],
            takes_reasoning=_THOUGHT in texts["thought"] + texts["thought and call"],
            takes_one_text_with_calls=bool(texts["thought and call"]) and not texts["content and call"],
            reasoning=reasoning,
            opens_reasoning=reasoning.is_opened_by(texts["asked"]),
            turn_marks=any_of(tag for tag in between_turns if tag not in brackets),
            call_marks=tuple(
                tag for tag in TAG.findall(texts["call"].partition(_TOOL)[0]) if tag not in texts["plain"]
            ),
        )

    def shown(self, messages: list[Message], schemas: Schemas | None = None) -> tuple[list[Message], Schemas | None]:
        """The messages and the tools to give the template. What it has no place for goes into the messages' text."""
        messages = _with_tools_named(messages) if self.takes_tools else _without_tool_role(messages)
        messages = [self.turn(message) if message["role"] == "assistant" else message for message in messages]
        if not schemas:
            return messages, None
        if not self.takes_tools:
            return self._instructed(messages, instructions(schemas)), None
        if not self.explains_calls:
            return self._instructed(messages, f"You have tools. {_HOW_TO_CALL}"), schemas
        return messages, schemas

    def content_before_calls(self, said: str) -> str:
        """`said` reaches from a turn's reasoning to its first call."""
        content = self.reasoning.content(said, precedes_calls=True)
        for mark in reversed(self.call_marks):
            content = content.rstrip().removesuffix(mark)
        return content

    def divided(self, message: Message) -> tuple[str, str]:
        """An assistant's reasoning and content. The reasoning may be in a field, or at the start of the content."""
        reasoning = reasoning_of(message)
        content = message["content"]
        for form in (self.reasoning, ReasoningForm()):
            begins_so = form.is_bracketed or content.lstrip().startswith(form.opening.strip())
            if TAG.fullmatch(form.end) and form.end in content and begins_so:
                inline, said = form.divide(content)
                return reasoning or inline, form.content(said).lstrip("\n")
        return reasoning, content

    def turn(self, message: Message) -> Message:
        """One of the assistant's. `calls_as_written` is the model's own text for its content and calls."""
        calls = message.get("tool_calls")
        if calls and not (self.takes_tools and self.writes_calls):
            content = message.get("calls_as_written") or message["content"] + "".join(map(_as_text, calls))
            message = message | {"content": content}
            calls = None
        reasoning, content = (defused(text, self.turn_marks) for text in self.divided(message))
        turn: Message = {"role": "assistant", "content": content}
        if calls:
            turn["tool_calls"] = [self._call_as_text(call) for call in calls]
        if self.takes_reasoning and reasoning:
            if calls and content and self.takes_one_text_with_calls:
                return _with_reasoning(turn | {"content": ""}, f"{reasoning}\n\n{content}")
            return _with_reasoning(turn, reasoning)
        if self.reasoning.is_bracketed and self.reasoning.end in message["content"] and not reasoning_of(message):
            return turn | {"content": defused(message["content"], self.turn_marks)}  # with its own spacing
        if reasoning:
            return turn | {"content": self.reasoning.opening + reasoning + self.reasoning.closing + content}
        return turn

    def _call_as_text(self, call: Message) -> Message:
        function = call["function"]
        return call | {"function": function | {"arguments": defused(function["arguments"], self.turn_marks)}}

    def _instructed(self, messages: list[Message], text: str) -> list[Message]:
        first, *rest = messages
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
        if self.has_system:
            return [{"role": "system", "content": text}, *messages]
        return [first | {"content": f"{text}\n\n{first['content']}"}, *rest]


def is_plain(messages: list[Message]) -> bool:
    """Whether every template takes them as they are."""
    return all(message["role"] in ("system", "user") for message in messages)


def instructions(schemas: Schemas) -> str:
    """For a model whose chat template knows no tools."""
    listed = "\n".join(json.dumps(schema.get("function", schema), ensure_ascii=False) for schema in schemas)
    return f"You may call these tools:\n<tools>\n{listed}\n</tools>\n{_HOW_TO_CALL}"


def as_responses(outputs: list[str]) -> str:
    return "\n".join(f"<tool_response>\n{output}\n</tool_response>" for output in outputs)


def _as_text(call: Message) -> str:
    function = call["function"]
    return f'<tool_call>{{"name": {json.dumps(function["name"])}, "arguments": {function["arguments"]}}}</tool_call>'


def _with_tools_named(messages: list[Message]) -> list[Message]:
    """Some templates write a result only with its call's id and name. One that answers no call is the user's."""
    unanswered: list[Message] = []
    named = []
    for message in messages:
        if message["role"] == "assistant":
            unanswered = list(message.get("tool_calls") or ())
        if message["role"] == "tool" and unanswered:
            call = next((call for call in unanswered if call["id"] == message.get("tool_call_id")), unanswered[0])
            unanswered.remove(call)
            named.append({"name": call["function"]["name"], **message, "tool_call_id": call["id"]})
        else:
            named += _without_tool_role([message])
    return named


def _without_tool_role(messages: list[Message]) -> list[Message]:
    """A round's results become one message of the user's."""
    plain: list[Message] = []
    follows_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if is_result and follows_result:
            plain[-1]["content"] += "\n" + as_responses([message["content"]])
        else:
            plain.append({"role": "user", "content": as_responses([message["content"]])} if is_result else message)
        follows_result = is_result
    return plain
