"""A Hugging Face checkpoint's folder, checked from its headers alone."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from yeto.config.files.text import read_text
from yeto.errors import BadInput, quoted, some
from yeto.families import text_config
from yeto.quant.files.tensor_file import StoredTensor, read_header

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
COMPANIONS = (
    "*token*.json",
    "*.model",
    "*.tiktoken",
    "vocab.*",
    "merges.txt",
    "*.jinja",
    "chat_template*.json",
    "additional_chat_templates/*.jinja",
    "*processor*.json",
    "generation_config.json",
    "*.py",
    "LICENSE*",
)
"""The files beside the weights that an engine needs: tokenizer, chat template, processor, and a model's own code."""


def read_json_object(path: Path, limit_mib: int = 128) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path, limit_mib))
    except json.JSONDecodeError as error:
        raise BadInput(f"{path}:{error.lineno}: is not valid JSON: {error.msg}. Copy the file again.") from None
    except (RecursionError, ValueError):
        content = None
    if not isinstance(content, dict):
        raise BadInput(f"{path}: must hold a JSON object of modest depth. Copy the file again.")
    return content


def read_config(folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG).is_file():
        cause = f"has no {CONFIG}, so it is not a finished checkpoint" if folder.is_dir() else "is not a folder"
        raise BadInput(f"{folder}: {cause}. Name the folder that holds a model's {CONFIG} and weights.")
    config = read_json_object(folder / CONFIG, 8)
    for key, kind in (("model_type", str), ("text_config", dict), ("quantization_config", dict)):
        if not isinstance(config.get(key), kind | None):
            raise BadInput(f"{folder / CONFIG}: `{key}` cannot be {quoted(config[key])}. Copy the file again.")
    return config


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: dict[str, Any]
    tensors: dict[str, StoredTensor]

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        config = read_config(folder)
        listed = _read_index(folder)
        files = sorted(set(listed.values())) if listed else sorted(file.name for file in folder.glob("*.safetensors"))
        if not listed and "model.safetensors" in files:
            files = ["model.safetensors"]
        tensors: dict[str, StoredTensor] = {}
        for file in files:
            for tensor in read_header(folder / file):
                other = tensors.setdefault(tensor.name, tensor)
                if other is not tensor:
                    raise BadInput(
                        f"{folder}: {tensor.name} is in both {other.path.name} and {file}. Remove the stale file."
                    )
        if not tensors:
            raise BadInput(f"{folder}: has no safetensors weights. Save the model in that format.")
        if listed:
            _check_index(folder, listed, tensors)
        else:
            _check_numbering(folder, files)
        return cls(folder, config, tensors)

    def companions(self) -> dict[str, Path]:
        files = (file for pattern in COMPANIONS for file in self.folder.glob(pattern) if file.is_file())
        return {str(file.relative_to(self.folder)): file for file in sorted(files)}


def _read_index(folder: Path) -> dict[str, str]:
    if not (folder / INDEX).exists():
        return {}
    listed = read_json_object(folder / INDEX).get("weight_map")
    if not isinstance(listed, dict) or not listed:
        raise BadInput(f"{folder / INDEX}: has no `weight_map`. Copy the file again.")
    for name, file in listed.items():
        if (
            not isinstance(file, str)
            or "/" in file
            or "\\" in file
            or "\0" in file
            or not file.endswith(".safetensors")
        ):
            raise BadInput(
                f"{folder / INDEX}: puts {name} in {quoted(file)}, which is outside the folder or not a safetensors "
                "file. An index must hold plain file names."
            )
    return listed


def _check_index(folder: Path, listed: dict[str, str], tensors: dict[str, StoredTensor]) -> None:
    actual = {name: tensor.path.name for name, tensor in tensors.items()}
    if actual != listed:
        name = min(name for name in actual.keys() | listed.keys() if actual.get(name) != listed.get(name))
        raise BadInput(
            f"{folder / INDEX}: disagrees with the files. It puts {name} in {listed.get(name, 'no file')}, but that "
            f"tensor is in {actual.get(name, 'no file')}. Take the index and the files from the same save."
        )


def _check_numbering(folder: Path, files: list[str]) -> None:
    total = files[0].removesuffix(".safetensors").rpartition("-of-")[2]
    if total.isdecimal() and "-of-" in files[0] and int(total) > len(files):
        raise BadInput(f"{folder}: has no index, and only {some(files)} of {int(total)} files. Copy the rest.")


def image_token(folder: Path) -> int:
    config = read_config(folder)
    token = config.get("image_token_id", config.get("image_token_index"))
    if token is None:
        raise BadInput(f"{folder}/config.json: has no image_token_id. Add the token that stands for an image.")
    return int(token)


def stop_tokens(folder: Path) -> list[int]:
    """The tokens that end an answer. An engine that is told to skip generation_config.json misses some."""
    configs = [text_config(read_config(folder))]
    if (folder / "generation_config.json").exists():
        configs.append(read_json_object(folder / "generation_config.json"))
    tokens: list[object] = []
    for config in configs:
        listed = config.get("eos_token_id")
        tokens.extend(listed if isinstance(listed, list) else [listed])
    return sorted({token for token in tokens if isinstance(token, int)})
