"""A prompt's chat messages, stored in the form of OpenAI's API, which vLLM takes."""

import ast
import contextlib
import json
import re
from collections.abc import Callable
from typing import Any

from yeto.errors import quoted
from yeto.exchange.prompts import IMAGE_MARK
from yeto.tasks.images import BadRow

Message = dict[str, Any]
_ROLES = {"human": "user", "gpt": "assistant"}
"""ShareGPT's names, which a chat template would write out as they are."""
_REASONING_KEYS = ("reasoning_content", "thinking")
_STARTS_AS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")


def parse_cell(text: str) -> Any:
    """An object that was saved as text, by JSON or by Python as pandas does. None if it is neither."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    try:
        # numpy prints the items of an array on lines of their own, with no commas. A string has no bare line break.
        return ast.literal_eval(re.sub(r"\}\n\s*\{", "}, {", text.strip()))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def read_messages(prompt: Any, *, with_reasoning: bool = False) -> list[Message]:
    """Read a row's prompt: text, or a list of messages, which may itself have been saved as text."""
    if isinstance(prompt, str) and _STARTS_AS_MESSAGES.match(prompt):
        parsed = parse_cell(prompt)
        if parsed is None and prompt.rstrip().endswith("]"):
            raise BadRow(f"the prompt looks like a list of messages, and is not valid JSON: {quoted(prompt)}. Fix it.")
        prompt = parsed or prompt
    if isinstance(prompt, str) and not prompt.isspace():
        return [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list) or not prompt or not all(map(_is_message, prompt)):
        raise BadRow(f"the prompt must be text, or a list of messages with `role` and `content`, not {quoted(prompt)}.")
    messages = [_read_message(message) for message in prompt]
    for message, written in zip(messages, prompt, strict=True) if with_reasoning else ():
        message |= {key: written[key] for key in _REASONING_KEYS if isinstance(written.get(key), str)}
    return messages


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    only_calls_tools = message.get("content") is None and bool(message.get("tool_calls"))
    return only_calls_tools or isinstance(message.get("content"), str | list)


def _joined_parts(parts: list[Any]) -> str:
    """A part that stands for an image becomes its mark. The image itself is in the row's `images`."""
    texts = []
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "text" and isinstance(part.get("text"), str):
            texts.append(part["text"])
        elif kind == "image" and not any(value for key, value in part.items() if key != "type"):
            texts.append(IMAGE_MARK)
        else:
            raise BadRow(
                f"a message has the part {quoted(part)}. Keep only text, and put images in the column `images`."
            )
    return "".join(texts)


def _read_message(written: Message) -> Message:
    """Parquet gives every message every key, so a null counts as absent."""
    content = written.get("content") or ""
    role = _ROLES.get(written["role"], written["role"])
    message: Message = {"role": role, "content": _joined_parts(content) if isinstance(content, list) else content}
    calls = written.get("tool_calls")
    if calls:
        if not isinstance(calls, list):
            raise BadRow(f"`tool_calls` must be a list, not {quoted(calls)}.")
        message["tool_calls"] = [_read_tool_call(call, number) for number, call in enumerate(calls)]
    if written.get("tool_call_id") is not None:
        message["tool_call_id"] = str(written["tool_call_id"])
    if written["role"] == "tool" and written.get("name") is not None:
        message["name"] = str(written["name"])
    return message


def _read_tool_call(call: Any, number: int) -> dict[str, Any]:
    try:
        function = call.get("function") or call
        name = function["name"]
        arguments = function.get("arguments") or {}
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if not isinstance(name, str) or not isinstance(arguments, dict):
            raise TypeError
        encoded = json.dumps(arguments, ensure_ascii=False)
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        raise BadRow(f"a tool call must have a `name` and an object of `arguments`, not {quoted(call)}.") from None
    call_id = str(call.get("id") or f"call_{number}")
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": encoded}}


def for_template(message: Message) -> Message:
    """A chat template takes a call's arguments as an object, and the API as text. vLLM converts them too."""
    if not message.get("tool_calls"):
        return message
    calls = []
    for call in message["tool_calls"]:
        function = dict(call["function"])
        if isinstance(function.get("arguments"), str):
            function["arguments"] = json.loads(function["arguments"])
        calls.append({**call, "function": function})
    return {**message, "content": message.get("content") or "", "tool_calls": calls}


def in_parts(message: Message, image_part: Callable[[], dict[str, Any]]) -> Message:
    """Its content as a list, with a part for each image's mark."""
    parts = []
    for position, text in enumerate(message["content"].split(IMAGE_MARK)):
        if position:
            parts.append(image_part())
        if text:
            parts.append({"type": "text", "text": text})
    return {**message, "content": parts}


def assistant_calling(calls: list[tuple[str, dict[str, Any]]], *, names_in_ids: bool = False) -> Message:
    """A made-up turn. Mistral's template wants ids of nine letters and digits."""
    written = [
        {
            "id": f"functions.{name}:{number}" if names_in_ids else f"call{number:05d}",
            "name": name,
            "arguments": arguments,
        }
        for number, (name, arguments) in enumerate(calls)
    ]
    return _read_message({"role": "assistant", "tool_calls": written})
