"""Images as a model's inputs. The engine and the trainer both go through here, so they see the same."""

import inspect
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

Inputs = dict[str, torch.Tensor]
_TEXT_INPUTS = ("input_ids", "attention_mask", "mm_token_type_ids", "token_type_ids")


def image_token(model: Any) -> int | None:
    token: int | None = getattr(model.config, "image_token_id", None)
    return token


def image_marks(model: Any, tokens: torch.Tensor) -> Inputs:
    """Some models place their images by a second row of ids."""
    wanted = "mm_token_type_ids" in inspect.signature(model.base_model.forward).parameters
    return {"mm_token_type_ids": tokens.eq(model.config.image_token_id).int()} if wanted else {}


class ImageReader:
    def __init__(self, folder: Path, dtype: torch.dtype, trusts_code: bool = False) -> None:
        self.processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=trusts_code)
        self._dtype = dtype
        self.template: str | None = self.processor.chat_template

    def pixels(self, images: Sequence[bytes], options: dict[str, Any]) -> tuple[list[int], Inputs]:
        """The tokens that the images become, and the model's other inputs."""
        from PIL import Image

        text = str(self.processor.image_token) * len(images)
        opened = [Image.open(io.BytesIO(image)).convert("RGB") for image in images]
        processed = self.processor(
            text=[text], images=[opened], return_tensors="pt", add_special_tokens=False, **options
        )
        inputs = {
            name: value.to(self._dtype) if value.is_floating_point() else value
            for name, value in processed.items()
            if name not in _TEXT_INPUTS and isinstance(value, torch.Tensor)
        }
        return processed["input_ids"][0].tolist(), inputs
