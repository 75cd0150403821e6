"""A chat's messages as tokens, and its images as the model's inputs."""

import base64
from pathlib import Path
from typing import Any

import torch
import transformers

from yeto.engine.protocol import ApiError, TokenizeBody
from yeto.modeling.images import ImageReader, Inputs


class ChatReader:
    def __init__(self, folder: Path, dtype: torch.dtype, *, sees: bool) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        has_processor = sees and any(folder.glob("*processor_config.json"))
        self._images = ImageReader(folder, dtype) if has_processor else None

    def _in_parts(self, message: dict[str, Any], images: list[bytes]) -> dict[str, Any]:
        """As a vision model's template takes it. Only data URLs are read, so nothing is ever fetched."""
        content = message["content"]
        parts: list[Any] = [{"type": "text", "text": content}] if isinstance(content, str) else content
        for url in (part["image_url"]["url"] for part in parts if part["type"] == "image_url"):
            if not url.startswith("data:"):
                raise ValueError("an image must be a data URL")
            images.append(base64.b64decode(url.partition(",")[2]))
        return {**message, "content": [{"type": "image"} if part["type"] == "image_url" else part for part in parts]}

    def read(self, body: TokenizeBody) -> tuple[list[int], Inputs]:
        if body.messages is None:
            return self.tokenizer.encode(body.prompt or ""), {}
        images: list[bytes] = []
        options = {"add_generation_prompt": body.add_generation_prompt, "tools": body.tools, "tokenize": False}
        try:
            messages = [self._in_parts(each, images) for each in body.messages] if self._images else body.messages
            if not self._images and not all(isinstance(each["content"], str) for each in messages):
                raise ValueError("this model reads only text")
            template = self._images.template if self._images else None
            text = self.tokenizer.apply_chat_template(
                messages, chat_template=template, **options, **body.chat_template_kwargs or {}
            )
            if self._images and images:
                return self._images.read(text, images, body.mm_processor_kwargs or {})
        except Exception as error:  # a template or a processor may raise anything
            raise ApiError(400, f"The messages cannot be read: {error}") from None
        return self.tokenizer.encode(text, add_special_tokens=False), {}
