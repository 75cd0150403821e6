"""What an environment says after a reset or a step, in the one form that the sampler reads."""

import base64
import io
import json
from pathlib import Path
from typing import Any

from pydantic import Field

from yeto.exchange.prompts import IMAGE_MARK
from yeto.exchange.records import Part
from yeto.tasks.chat.messages import Message, read_messages
from yeto.tasks.data.cells import BadRow
from yeto.tasks.data.images import read_images
from yeto.tasks.workers.function_worker import BadResult, excerpt, finite_number, numbers_in

_KEYS = ("messages", "history", "tools", "reward", "done")
_ROLES = ("system", "developer", "user", "assistant", "tool")


class Observation(Part):
    messages: list[Message] = Field(default_factory=list)
    """One with images has them in `images`, in base64, and a mark for each in its text."""
    rewrites: bool = False
    """Whether the messages replace the chat so far."""
    tools: list[dict[str, Any]] | None = None
    """Their schemas. None leaves them as they were."""
    method_tools: list[str] = Field(default_factory=list)
    """The tools that are functions, which yeto calls. The calls of any other go to `step`."""
    reward: float = 0
    done: bool = False
    metrics: dict[str, float] = Field(default_factory=dict)
    incident: str | None = None
    """With `done`, what went wrong although there is a reward."""
    speaker: str = ""
    """Who takes the next turn, where the model plays several parts."""
    untrained: list[str] = Field(default_factory=list)
    """Speakers whose turns are not to be trained on."""


def _image_entry(image: Any) -> Any:
    """The image as `read_images` takes it."""
    if isinstance(image, dict) and "url" in image:
        return image["url"]
    if isinstance(image, Path):
        return str(image)
    if not hasattr(image, "save"):
        return image
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def _text_and_images(written: Message) -> tuple[Any, list[Any]]:
    content = written.get("content")
    images = list(written.get("images") or ())
    if not isinstance(content, list):
        return content, images
    parts = []
    for part in content:
        image = (part.get("image") or part.get("image_url")) if isinstance(part, dict) else None
        if image is not None:
            images.append(image)
        parts.append(part if image is None else {"type": "image"})
    return parts, images


def _message(written: Any, folder: Path) -> Message:
    if not isinstance(written, dict) or written.get("role") not in _ROLES:
        raise BadRow(f"a message must be a dict whose `role` is one of {', '.join(_ROLES)}, not {excerpt(written)}.")
    content, images = _text_and_images(written)
    is_empty_reply = content is None and written["role"] == "assistant"
    [message] = read_messages([written | {"content": "" if is_empty_reply else content}])
    message["content"] = message["content"].encode(errors="replace").decode()
    reasoning = message.pop("reasoning_content", None)
    if reasoning:
        message["reasoning"] = reasoning
    if images:
        marks = message["content"].count(IMAGE_MARK)
        if marks not in (0, len(images)):
            raise BadRow(f"a message has {len(images)} images, and {marks} `{IMAGE_MARK}` marks. Give each image one.")
        message["content"] = IMAGE_MARK * (len(images) - marks) + message["content"]
        read = read_images(list(map(_image_entry, images)), folder)
        message["images"] = [base64.b64encode(image).decode() for image in read]
    return message


def messages_in(written: Any, folder: Path) -> list[Message]:
    """Read an environment's messages. Text counts as one of the user's, and an image's path starts from `folder`."""
    if isinstance(written, str):
        written = {"role": "user", "content": written}
    try:
        return [_message(message, folder) for message in (written if isinstance(written, list | tuple) else [written])]
    except BadRow as cause:
        raise BadResult(str(cause).removesuffix(".")) from None


def tool_schema(written: Any) -> dict[str, Any]:
    """A tool's schema in OpenAI's form. It may be written with or without the outer `function`."""
    function = written.get("function", written) if isinstance(written, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadResult(f"a tool must be a function, or a schema with a `name`, not {excerpt(written)}")
    return {"type": "function", "function": json.loads(json.dumps(function))}


def after_step(result: Any, folder: Path) -> Observation:
    """Read what `step` returned, except for its tools, which need the environment itself."""
    if not isinstance(result, dict):
        raise BadResult(f"step returned {excerpt(result)}, and must return a dict of `messages`, `reward` and `done`")
    reward = finite_number(result.get("reward", 0))
    if reward is None:
        raise BadResult(f"step returned the reward {excerpt(result['reward'])}, which is no finite number")
    done = bool(result.get("done"))
    history = result.get("history")
    messages = result.get("messages")
    if not done and history is None and messages is None:
        raise BadResult(
            f"step returned only {', '.join(map(repr, result)) or 'an empty dict'}. "
            "Return `messages` or `history` for the model, or set `done`"
        )
    return Observation(
        messages=[] if done else messages_in(history or [], folder) + messages_in(messages or [], folder),
        rewrites=history is not None,
        reward=reward,
        done=done,
        metrics=numbers_in({key: value for key, value in result.items() if key not in _KEYS}),
    )
