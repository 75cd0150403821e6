"""An episode's messages so far, and how they are put to the chat template."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass

from yeto.exchange.prompts import IMAGE_MARK, Row
from yeto.sampler.prompting import Messages
from yeto.tasks.messages import Message, read_messages
from yeto.tasks.special_tokens import defused
from yeto.tasks.tool_parsers.forms import Call
from yeto.tasks.tools import as_responses

_MARK = re.compile(re.escape(IMAGE_MARK))


@dataclass(frozen=True)
class Turn:
    """What the model wrote in one turn."""

    text: str
    """All of it, with its reasoning and its calls."""
    reasoning: str | None
    content: str
    """What it says after its reasoning, and before its calls."""
    calls: dict[str, Call]
    """By their ids."""
    before_calls: str

    def message(self, call_ids: list[str] | None = None) -> Message:
        """As an environment gets it: a call in OpenAI's form, and with its name and arguments at the top too."""
        calls = []
        for call_id, call in self.calls.items():
            if call.name and (call_ids is None or call_id in call_ids):
                function = {"name": call.name, "arguments": call.arguments}
                calls.append({"id": call_id, "type": "function", "function": function, **function})
        return {"role": "assistant", "content": self.content, "reasoning": self.reasoning, "tool_calls": calls}


def _identity(message: Message) -> tuple[str, ...]:
    ids = [call["id"] for call in message.get("tool_calls") or ()]
    return message["content"].strip(), (message.get("reasoning") or "").strip(), *ids


class Chat:
    def __init__(self, row: Row, system: str | None) -> None:
        self._row = row
        self._system = system
        self.messages: Messages = list(row.messages)
        self.new_images: dict[str, bytes] = {}
        """Those that the environment gave, by their digests."""
        self._turns: dict[tuple[str, ...], Turn] = {}
        """So that one which comes back unchanged in a rewritten history is written as the model wrote it."""

    def add_turn(self, turn: Turn) -> None:
        self._turns[_identity(turn.message())] = turn
        self.messages.append(turn.message())

    def add(self, messages: Messages, *, rewrites: bool) -> None:
        if rewrites:
            lacks_system = self._system and messages and messages[0]["role"] != "system"
            self.messages = [{"role": "system", "content": self._system}] if lacks_system else []
        for message in messages:
            images = {"images": list(map(self._digest_of, message["images"]))} if "images" in message else {}
            self.messages.append(message | images)

    def _digest_of(self, encoded: str) -> str:
        image = base64.b64decode(encoded)
        digest = hashlib.sha256(image).hexdigest()
        self.new_images[digest] = image
        return digest

    def _images_by_message(self) -> list[list[str]]:
        """The row's own images fill the marks that come before the model's first turn."""
        unplaced = list(self._row.images)
        by_message = []
        for message in self.messages:
            if message["role"] == "assistant":
                unplaced = []
            marks = message["content"].count(IMAGE_MARK)
            if "images" in message or marks > len(unplaced):
                by_message.append(message.get("images", []))
            else:
                by_message.append(unplaced[:marks])
                del unplaced[:marks]
        return by_message

    def for_template(self, special: re.Pattern[str], *, knows_tools: bool) -> tuple[Messages, list[str]]:
        """The messages, and the digests of their images. What answers the model cannot spell a special token."""
        by_message = self._images_by_message()
        shown: Messages = []
        has_spoken = False
        for written, images in zip(self.messages, by_message, strict=True):
            message = {key: value for key, value in written.items() if key != "images"}
            if message["role"] == "assistant":
                has_spoken = True
                message = self._models_message(message, knows_tools)
            elif has_spoken:
                message["content"] = defused(message["content"], special)
            if any(by_message) and not images:
                message["content"] = defused(message["content"], _MARK)
            shown.append(message)
        digests = [digest for images in by_message for digest in images]
        return _with_tools_named(shown) if knows_tools else _without_tool_role(shown), digests

    def _models_message(self, message: Message, knows_tools: bool) -> Message:
        """Its reasoning stays in its text, where a template that drops reasoning looks for it."""
        turn = self._turns.get(_identity(message))
        calls = read_messages([message])[0].get("tool_calls")
        thought = f"<think>\n{message['reasoning']}\n</think>\n\n" if message.get("reasoning") else ""
        if calls and knows_tools:
            content = turn.before_calls if turn else thought + message["content"]
            return {"role": "assistant", "content": content, "tool_calls": calls}
        if turn:
            return {"role": "assistant", "content": turn.text}
        return {"role": "assistant", "content": thought + message["content"] + "".join(map(_as_text, calls or ()))}


def _as_text(call: Message) -> str:
    function = call["function"]
    return f'<tool_call>{{"name": {json.dumps(function["name"])}, "arguments": {function["arguments"]}}}</tool_call>'


def _with_tools_named(messages: Messages) -> Messages:
    """Some templates write a result only with its call's id and name. One that answers no call is the user's."""
    unanswered: list[Message] = []
    named = []
    for message in messages:
        if message["role"] == "assistant":
            unanswered = list(message.get("tool_calls") or ())
        if message["role"] == "tool" and unanswered:
            call = next((call for call in unanswered if call["id"] == message.get("tool_call_id")), unanswered[0])
            unanswered.remove(call)
            named.append({"name": call["function"]["name"], "tool_call_id": call["id"], **message})
        else:
            named += _without_tool_role([message])
    return named


def _without_tool_role(messages: Messages) -> Messages:
    """A round's results become one message of the user's."""
    plain: Messages = []
    follows_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if is_result and follows_result:
            plain[-1]["content"] += "\n" + as_responses([message["content"]])
        else:
            plain.append({"role": "user", "content": as_responses([message["content"]])} if is_result else message)
        follows_result = is_result
    return plain
