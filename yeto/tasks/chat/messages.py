"""Chat messages as people publish them, stored in the form of OpenAI's API, which vLLM takes."""

import ast
import contextlib
import json
import re
from collections.abc import Callable
from typing import Any

from yeto.errors import quoted
from yeto.exchange.prompts import IMAGE_MARK
from yeto.tasks.data.cells import BadRow, is_empty

Message = dict[str, Any]
"""`role` and `content`. An assistant's may have `reasoning_content` and `tool_calls`, and a tool's `tool_call_id` and
`name`. In SFT, `weight: 0` marks a turn that is not learned, and `prefilled` is the start of one that its prompt gave.
"""
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_CALL = "tool_call"
_ROLE_NAMES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai", "bing", "bard"),
    "tool": ("tool", "function", "observation", "tool_response", "function_response", "ipython", "environment"),
    _CALL: ("tool_call", "function_call"),
}
_ROLES = {name: role for role, names in _ROLE_NAMES.items() for name in names}
_WEIGHT_KEYS = ("weight", "loss", "loss_scale", "loss_mask", "step_loss_mask", "train", "training")
"""0 or false marks a turn that is not learned: OpenAI's, ms-swift's, slime's and axolotl's keys."""
_CONTENT_KEYS = ("content", "value", "text")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_KEYS_OF_EVERY_ROLE = {"role", "from", "tool_call_id", "masked", *_CONTENT_KEYS, *_WEIGHT_KEYS}
_ASSISTANT_KEYS = {*_KEYS_OF_EVERY_ROLE, *REASONING_KEYS, "tool_calls", "function_call", "refusal"}
_READ_KEYS = {"assistant": _ASSISTANT_KEYS, _CALL: _ASSISTANT_KEYS, "tool": {*_KEYS_OF_EVERY_ROLE, "name"}}
_RESULT_TAGS = re.compile(r"</?tool_response>")
_STARTS_AS_MESSAGES = re.compile(
    r"""\s*\[\s*\{\s*["'](role|content|from|value|human|tool_calls|function_call|reasoning_content)["']\s*:"""
)


def parse_cell(text: str) -> Any:
    """An object that was saved as text, by JSON or by Python as pandas does. None if it is neither."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    try:
        # numpy prints the items of an array on lines of their own, with no commas. A string has no bare line break.
        return ast.literal_eval(re.sub(r"\}\n\s*\{", "}, {", text.strip()))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def parsed(cell: Any) -> Any:
    """A table's cell can hold a list or an object only as text."""
    return parse_cell(cell) if isinstance(cell, str) else cell


def listed_messages(cell: Any) -> list[Any] | None:
    """The cell's messages as they are written, or None if it holds something else."""
    if isinstance(cell, str) and _STARTS_AS_MESSAGES.match(cell):
        messages = parse_cell(cell)
        if messages is None and cell.rstrip().endswith("]"):
            raise BadRow(f"the prompt looks like a list of messages, and is not valid JSON: {quoted(cell)}. Fix it.")
        cell = messages
    if not isinstance(cell, list) or not cell:
        return None
    return cell if all(map(is_message, cell)) else None


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return "role" in value or "human" in value or ("from" in value and not value.keys().isdisjoint(_CONTENT_KEYS))


def _content_of(written: dict[str, Any]) -> Any:
    """A message's or a part's content, under whichever name it has. None if it has none."""
    return next((written[key] for key in _CONTENT_KEYS if written.get(key) is not None), None)


def read_messages(prompt: Any, images: list[Any] | None = None, unread_keys: set[str] | None = None) -> list[Message]:
    """Read text, or a list of messages, which may itself have been saved as text.

    The messages' images are added to `images`, and their keys that reach no token to `unread_keys`.
    """
    listed = listed_messages(prompt)
    if listed is None and isinstance(prompt, str) and prompt.strip():
        return [{"role": "user", "content": prompt}]
    if listed is None:
        raise _no_messages(prompt)
    messages: list[Message] = []
    for written in listed:
        if "role" not in written and "human" in written:  # ms-swift's ShareGPT has a question and its answer in one
            pair = [{"role": role, "content": written[role]} for role in ("human", "assistant") if role in written]
            messages += [_read_message(message, images) for message in pair]
            continue
        role = _role_of(written)
        if role == "system" and len(listed) > 1 and _is_empty_cell(_content_of(written)):
            continue  # an empty message would displace the template's own
        message = _read_message(written, images)
        if unread_keys is not None:
            others = written.keys() - _READ_KEYS.get(role, _KEYS_OF_EVERY_ROLE)
            unread_keys.update(str(key) for key in others if written[key] and not is_empty(written[key]))
        if role == _CALL and messages and messages[-1]["role"] == "assistant":
            _add_calls(messages[-1], message)
        else:
            messages.append(message)
    return messages


def _is_empty_cell(content: Any) -> bool:
    """Null or NaN. An empty text was written on purpose."""
    return is_empty(content) and not isinstance(content, str)


def with_bare_results(messages: list[Message]) -> list[Message]:
    """Take off the tags that Hermes' rows have around each tool's result, since the template writes its own."""
    bare = []
    for message in messages:
        pieces = _RESULT_TAGS.split(message["content"]) if message["role"] == "tool" else []
        outside, results = pieces[::2], pieces[1::2]
        if len(outside) > len(results) > 0 and not "".join(outside).strip():
            bare += [message | {"content": result.strip()} for result in results]
        else:
            bare.append(message)
    return bare


def _no_messages(prompt: Any) -> BadRow:
    return BadRow(f"the prompt must be text, or a list of messages with `role` and `content`, not {quoted(prompt)}.")


def _add_calls(turn: Message, calling: Message) -> None:
    """ms-swift gives each call of a turn a message of its own."""
    calls = [*turn.get("tool_calls", ()), *calling["tool_calls"]]
    turn["tool_calls"] = [call | {"id": _call_id(number)} for number, call in enumerate(calls)]


def _role_of(written: Message) -> str:
    name = written.get("role", written.get("from"))
    role = _ROLES.get(str(name).strip(" \t\n.:").lower())
    if role is None:
        raise BadRow(f"a message has the role {quoted(name)}. Use system, user, assistant or tool.")
    return role


def _read_message(written: Message, images: list[Any] | None = None) -> Message:
    role = _role_of(written)
    content = _content_of(written)
    if role == _CALL:
        return _read_message({**written, "role": "assistant", **_calls_in(content)})
    calls = written.get("tool_calls") or written.get("function_call")
    if content is None and not calls and role != "assistant":
        raise _no_messages([written])
    if _is_empty_cell(content):
        content = written.get("refusal") or ""
    reasoning = reasoning_of(written)
    if isinstance(content, list) and (role != "tool" or all(map(_is_part, content))):
        content, thoughts = _joined_parts(content, images)
        reasoning = reasoning or thoughts
    message: Message = {"role": role, "content": content if isinstance(content, str) else as_json(content)}
    if calls:
        message["tool_calls"] = _read_calls(calls)
    if written.get("tool_call_id") is not None:
        message["tool_call_id"] = str(written["tool_call_id"])
    if role == "tool" and written.get("name") is not None:
        message["name"] = str(written["name"])
    if role == "assistant" and reasoning.strip():
        message["reasoning_content"] = reasoning
    if role == "assistant" and _is_masked(written):
        message["weight"] = 0
    return message


def as_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        raise BadRow(f"holds {quoted(value)}, which is neither text nor JSON. Write it as text.") from None


def reasoning_of(message: Message) -> str:
    return next((message[key] for key in REASONING_KEYS if message.get(key) and isinstance(message[key], str)), "")


def _is_masked(written: Message) -> bool:
    for key in ("train_detail", "training_detail"):
        if written.get(key):
            raise BadRow(f"a message has `{key}`, and a turn is learned whole or not at all. Remove it.")
    weights = {key: written[key] for key in _WEIGHT_KEYS if not is_empty(written.get(key))}
    for key, weight in weights.items():
        if weight not in (0, 1):
            raise BadRow(f"a message has `{key}`: {quoted(weight)}. Give 1 to learn the turn, or 0 to pass over it.")
    return 0 in weights.values() or written.get("masked") is True  # torchtune's key


def _is_part(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") in ("text", "image", "image_url")


def _joined_parts(parts: list[Any], images: list[Any] | None) -> tuple[str, str]:
    """The content and the reasoning. A part that stands for an image becomes its mark."""
    texts = []
    thoughts = []
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        values = [value for key, value in part.items() if key != "type" and value] if kind else []
        if kind in ("text", "input_text", "output_text") and isinstance(_content_of(part), str):
            texts.append(_content_of(part))
        elif kind in ("thinking", "reasoning") and values and isinstance(values[0], str):
            thoughts.append(values[0])
        elif kind == "image" and not values:
            texts.append(IMAGE_MARK)
        elif kind in ("image", "image_url") and values and images is not None:
            image = part.get(kind) or values[0]
            images.append(image.get("url", image) if isinstance(image, dict) else image)
            texts.append(IMAGE_MARK)
        else:
            raise BadRow(f"a message has the part {quoted(part)}. Keep only text and images.")
    return "".join(texts), "\n\n".join(thoughts)


def _calls_in(content: Any) -> Message:
    """The fields of a turn whose content is its calls. LLaMA-Factory lets reasoning and tags stand before them."""
    thought = ""
    if isinstance(content, str):
        thought, _, content = content.rpartition("</think>")
        tagged = re.findall(r"<tool_call>(.*?)</tool_call>", content, re.DOTALL) if content.lstrip()[:1] == "<" else []
        content = [parse_cell(text) or text for text in tagged] or parse_cell(content) or content
    reasoning = {"reasoning_content": thought.replace("<think>", "", 1).strip()} if thought else {}
    return {"content": "", "tool_calls": content or [content], **reasoning}


def _read_calls(written: Any) -> list[dict[str, Any]]:
    calls = parsed(written) or written
    return [_read_tool_call(call, number) for number, call in enumerate(calls if isinstance(calls, list) else [calls])]


def _call_id(number: int) -> str:
    return f"call_{number}"


def _read_tool_call(call: Any, number: int) -> dict[str, Any]:
    try:
        function = call.get("function") or call
        name = function["name"]
        arguments: Any = next(filter(None, map(function.get, _ARGUMENT_KEYS)), {})
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if not isinstance(name, str) or not isinstance(arguments, dict):
            raise TypeError
        if not arguments and any(function[key] for key in function.keys() - {"name", "id", "type", "index"}):
            raise TypeError  # its arguments are under some other key
        encoded = json.dumps(arguments, ensure_ascii=False)
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        raise BadRow(f"a tool call must have a `name` and an object of `arguments`, not {quoted(call)}.") from None
    call_id = str(call.get("id") or _call_id(number))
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
    """The message with its content as a list, which has a part for each image's mark."""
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
