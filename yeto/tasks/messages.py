"""A prompt's chat messages, stored in the form of OpenAI's API, which vLLM takes."""

import json
from typing import Any

from yeto.errors import quoted
from yeto.tasks.images import BadRow

Message = dict[str, Any]


def read_messages(prompt: Any) -> list[Message]:
    """Read a row's prompt, which is either text or a list of messages."""
    if isinstance(prompt, str) and not prompt.isspace():
        return [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list) or not prompt or not all(map(_is_message, prompt)):
        raise BadRow(f"the prompt must be text, or a list of messages with `role` and `content`, not {quoted(prompt)}.")
    return [_read_message(message) for message in prompt]


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    only_calls_tools = message.get("content") is None and bool(message.get("tool_calls"))
    return only_calls_tools or isinstance(message.get("content"), str)


def _read_message(written: Message) -> Message:
    """Parquet gives every message every key, so a null counts as absent."""
    message = {"role": written["role"], "content": written.get("content") or ""}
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
