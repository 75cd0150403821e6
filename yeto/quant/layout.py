"""The files that a conversion or a release consists of, and where each tensor's values come from."""

import functools
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from yeto.quant.files.checkpoint import CONFIG, INDEX
from yeto.quant.files.tensor_file import ITEM_BYTES, build_header, byte_size
from yeto.quant.files.weights import Weight
from yeto.quant.grid import FP8


class Output(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    file: str
    weight: Weight
    holds: Literal["values", "codes", "scales"] = "values"
    bits: int = 0
    transposed: bool = False
    """Whether codes are stored with a row for each input."""

    @property
    def size(self) -> int:
        return byte_size(self.dtype, self.shape)


@dataclass(frozen=True)
class OutputFile:
    name: str
    header: bytes
    outputs: list[tuple[Output, int]]
    """Each with its offset in the file."""
    size: int


@dataclass(frozen=True)
class Layout:
    files: list[OutputFile]
    config: dict[str, Any]
    companions: dict[str, Path]
    carried: list[str]
    """Tensors that come from the template, because the source lacks them."""

    @classmethod
    def of(
        cls, outputs: Iterable[Output], config: dict[str, Any], companions: dict[str, Path], carried: list[str]
    ) -> "Layout":
        by_file: dict[str, list[Output]] = {}
        # Widest first keeps every tensor aligned.
        for output in sorted(outputs, key=lambda output: (output.file, -ITEM_BYTES[output.dtype], output.name)):
            by_file.setdefault(output.file, []).append(output)
        files = []
        for name, in_file in by_file.items():
            header, offsets = build_header((output.name, output.dtype, output.shape) for output in in_file)
            files.append(OutputFile(name, header, list(zip(in_file, offsets, strict=False)), offsets[-1]))
        return cls(files, config, companions, carried)

    @functools.cached_property
    def outputs(self) -> list[Output]:
        return [output for file in self.files for output, _ in file.outputs]

    @functools.cached_property
    def format(self) -> str:
        narrowest = min((output.bits for output in self.outputs if output.bits), default=None)
        if narrowest == FP8:
            return "fp8"
        return f"w{narrowest}a8" if narrowest else "bf16"

    def small_files(self) -> dict[str, bytes]:
        """Everything but the weights. The config comes last, as it is what makes a folder look like a model."""
        total_size = sum(file.size - len(file.header) for file in self.files)
        weight_map = dict(sorted((output.name, output.file) for output in self.outputs))
        # As `indent=2` would write it, which takes Python's slow encoder.
        lines = json.dumps(weight_map, separators=(",\n    ", ": "))[1:-1]
        index = (
            f'{{\n  "metadata": {{\n    "total_size": {total_size}\n  }},\n  "weight_map": {{\n    {lines}\n  }}\n}}\n'
        )
        written = {INDEX: index.encode(), CONFIG: (json.dumps(self.config, indent=2) + "\n").encode()}
        return {name: path.read_bytes() for name, path in self.companions.items()} | written
