"""An episode's messages so far, and how they are put to the chat template."""

import base64
import hashlib
import re
from dataclasses import dataclass

from yeto.exchange.prompts import IMAGE_MARK, Row
from yeto.sampler.rollouts.prompts import Messages
from yeto.tasks.chat.chat_form import ChatForm
from yeto.tasks.chat.messages import Message, read_messages
from yeto.tasks.chat.special_tokens import ControlTokens, defused
from yeto.tasks.chat.tool_parsers.forms import Call, CallForm, before_calls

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
    as_written: Message
    """The turn's `content`, with its calls. The reasoning is in there too, unless it has a channel of its own."""
    before_calls: str
    """That content, up to its calls."""

    @classmethod
    def read(cls, text: str, chat: ChatForm, call_form: CallForm, calls: dict[str, Call]) -> "Turn":
        """Parse a turn. `text` is what was sampled, and `calls` were found after its reasoning."""
        form = chat.reasoning
        reasoning, said = form.divide(text, begins_inside=chat.opens_reasoning)
        if chat.opens_reasoning:
            text = form.opening + text
        content = chat.content_before_calls(before_calls(call_form, said)) if calls else form.content(said)
        if form.is_bracketed and said:
            as_written = {"content": form.content(text)}
            before = (text.removesuffix(said) + content).rstrip()
        else:
            as_written = {"content": form.content(said), "reasoning_content": reasoning}
            before = content.rstrip()
        content = content.strip() if calls or reasoning else content
        return cls(text, reasoning or None, content, calls, as_written, before)

    def message(self, call_ids: list[str] | None = None) -> Message:
        """The turn as an environment gets it. A call has OpenAI's form, and its name and arguments at the top too."""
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
        """The images that the environment gave, by their digests."""
        self._turns: dict[tuple[str, ...], Turn] = {}
        """The model's turns. One that comes back unchanged in a rewritten history keeps the model's own text."""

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
        """Each message's images. The row's own fill the marks that come before the model's first turn."""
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

    def for_prompt(self, control: ControlTokens) -> tuple[Messages, list[str]]:
        """The messages, and the digests of their images. What the model is told cannot spell a special token."""
        by_message = self._images_by_message()
        shown: Messages = []
        has_spoken = False
        for written, images in zip(self.messages, by_message, strict=True):
            message = {key: value for key, value in written.items() if key != "images"}
            if message["role"] == "assistant":
                has_spoken = True
                message = self._models_message(message)
            else:
                message["content"] = defused(
                    message["content"], control.in_results if has_spoken else control.in_prompts
                )
            if any(by_message) and not images:
                message["content"] = defused(message["content"], _MARK)
            shown.append(message)
        return shown, [digest for images in by_message for digest in images]

    def _models_message(self, message: Message) -> Message:
        """The message for a turn that the model took, with its own spacing and its own text for its calls."""
        [read] = read_messages([message])
        turn = self._turns.get(_identity(message))
        if turn is None:
            return read
        if "tool_calls" not in read:
            return {"role": "assistant", **turn.as_written}
        calls = {"tool_calls": read["tool_calls"], "calls_as_written": turn.as_written["content"]}
        return {"role": "assistant", **turn.as_written, "content": turn.before_calls, **calls}
