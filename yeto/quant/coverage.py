"""What a conversion quantizes and what it leaves, by kind of tensor."""

import math
import re
from collections import Counter
from dataclasses import dataclass

from yeto.errors import some
from yeto.families import family_of, is_vision
from yeto.quant.files.tensor_file import ITEM_BYTES
from yeto.quant.layout import Layout

_NUMBER = re.compile(r"\.\d+(?=\.)")
_LARGE = 0.02
"""A kind of linear is large if it has this share of the layers' weights."""


@dataclass(frozen=True)
class TensorKind:
    name: str
    """With `*` for the numbers of layers and experts."""
    tensors: int
    bytes: int
    """As they are written, with their scales."""


@dataclass(frozen=True)
class Coverage:
    """The largest kinds come first."""

    quantized: list[TensorKind]
    left: list[TensorKind]
    warning: str | None


def coverage_of(layout: Layout) -> Coverage:
    """Count what is quantized, and warn of a large linear that no scheme quantizes.

    W4A8 leaves attention on purpose.
    """
    tensors: Counter[tuple[str, bool]] = Counter()
    sizes: Counter[tuple[str, bool]] = Counter()
    matrix_elements: Counter[str] = Counter()
    examples = {}
    scale_bytes = {output.weight.name: output.size for output in layout.outputs if output.holds == "scales"}
    for output in layout.outputs:
        if output.holds == "scales":
            continue
        kind = _NUMBER.sub(".*", output.name)
        is_quantized = output.holds == "codes"
        elements = math.prod(output.shape)
        tensors[kind, is_quantized] += 1
        sizes[kind, is_quantized] += elements * ITEM_BYTES[output.dtype] + scale_bytes.get(output.name, 0)
        examples[kind] = output.name
        if len(output.shape) > 1 and "*" in kind:
            matrix_elements[kind] += elements

    by_size = [(TensorKind(key[0], tensors[key], size), key[1]) for key, size in sizes.most_common()]
    left = [kind for kind, is_quantized in by_size if not is_quantized]
    targeted = re.compile("|".join(family_of(layout.config).quantized_modules(layout.config, "w8a8")))
    large = [
        kind.name
        for kind in left
        if matrix_elements[kind.name] > _LARGE * matrix_elements.total()
        and not is_vision(kind.name)
        and not (layout.format == "w4a8" and targeted.match(examples[kind.name].removesuffix(".weight")))
    ]
    warning = None
    if large:
        share = sum(matrix_elements[name] for name in large) / matrix_elements.total()
        warning = f"Large linears are left unquantized, {share:.0%} of the layers' weights: {some(large)}."
    return Coverage([kind for kind, is_quantized in by_size if is_quantized], left, warning)
