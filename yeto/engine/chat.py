"""A chat's messages as tokens, and its images as the model's inputs."""

import base64
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

from yeto.engine.protocol import ApiError, TokenizeBody
from yeto.modeling.images import ImageReader, Inputs
from yeto.tasks.chat.messages import for_template


@dataclass
class Prompt:
    tokens: list[int]
    images: Inputs = field(default_factory=dict)
    spans: list[dict[str, int]] = field(default_factory=list)
    """Where in the tokens each image lies."""


def _decoded(url: str) -> bytes:
    """The image in a data URL. No other URL is read, so nothing is ever fetched."""
    if not url.startswith("data:"):
        raise ValueError("an image must be a data URL")
    return base64.b64decode(url.partition(",")[2])


def _in_parts(message: dict[str, Any], urls: list[str]) -> dict[str, Any]:
    """The message with its content in parts, as a vision model's template takes it."""
    content = message["content"]
    parts: list[Any] = [{"type": "text", "text": content}] if isinstance(content, str) else content
    urls += [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]
    return {**message, "content": [{"type": "image"} if part["type"] == "image_url" else part for part in parts]}


class ChatReader:
    def __init__(
        self,
        folder: Path,
        dtype: torch.dtype,
        *,
        sees: bool,
        image_options: dict[str, Any] | None = None,
        trusts_code: bool = False,
    ) -> None:
        self._image_options = image_options or {}
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trusts_code)
        has_processor = sees and any(folder.glob("*processor_config.json"))
        self._images = ImageReader(folder, dtype, trusts_code) if has_processor else None

    def read(self, body: TokenizeBody) -> Prompt:
        if body.messages is None:
            return Prompt(self.tokenizer.encode(body.prompt or ""))
        urls: list[str] = []
        options = {"add_generation_prompt": body.add_generation_prompt, "tools": body.tools, "tokenize": False}
        try:
            messages = [for_template(message) for message in body.messages]
            if self._images:
                messages = [_in_parts(message, urls) for message in messages]
            if not self._images and not all(isinstance(message["content"], str) for message in messages):
                raise ValueError("this model reads only text")
            template = self._images.template if self._images else None
            text = self.tokenizer.apply_chat_template(
                messages, chat_template=template, **options, **body.chat_template_kwargs or {}
            )
        except Exception as error:  # a template may raise anything
            raise ApiError(400, f"The messages cannot be read: {error}") from None
        return self.expand(self.tokenizer.encode(text, add_special_tokens=False), urls)

    def expand(self, tokens: list[int], urls: list[str]) -> Prompt:
        """Expand tokens in which one stands for each image."""
        if not urls:
            return Prompt(tokens)
        if not self._images:
            raise ApiError(400, "This model reads only text.")
        mark = self.tokenizer.convert_tokens_to_ids(str(self._images.processor.image_token))
        if tokens.count(mark) != len(urls):
            raise ApiError(400, f"The prompt has places for {tokens.count(mark)} images, not for {len(urls)}.")
        try:
            images = list(map(_decoded, urls))
            processed = [self._images.pixels([image], self._image_options) for image in images]
            inputs = self._images.pixels(images, self._image_options)[1] if len(images) > 1 else processed[0][1]
        except Exception as error:  # a processor may raise anything
            raise ApiError(400, f"The images cannot be read: {error}") from None
        prompt = Prompt([], inputs)
        for token in tokens:
            if token != mark:
                prompt.tokens.append(token)
                continue
            image_tokens, _ = processed[len(prompt.spans)]
            prompt.spans.append({"offset": len(prompt.tokens), "length": len(image_tokens)})
            prompt.tokens += image_tokens
        return prompt
