"""Rows of plain BF16 matrices as one call of the kernel. A real MoE has tens of thousands of small ones."""

from dataclasses import dataclass, field

from yeto.quant.layout import Output

BUNDLE_ELEMENTS = 1 << 21
PART_ELEMENTS = 1 << 18
"""Small enough that a part is still in the cache when it is quantized."""


@dataclass
class MatrixBundle:
    """Parts of matrices whose codes are one run of the file that is written."""

    offset: int
    bits: int
    parts: list[tuple[Output, int, int]] = field(default_factory=list)
    """Each with its first row and the row after its last."""
    elements: int = 0
    scale_runs: list[list[int]] = field(default_factory=list)
    """The offset and the rows of each run of neighbouring scales."""

    def takes(self, offset: int, bits: int) -> bool:
        has_room = self.elements + PART_ELEMENTS <= BUNDLE_ELEMENTS
        return has_room and offset == self.offset + self.elements and bits == self.bits

    def add(self, codes: Output, start: int, stop: int, scales_offset: int) -> None:
        self.parts.append((codes, start, stop))
        self.elements += (stop - start) * codes.shape[1]
        if self.scale_runs and self.scale_runs[-1][0] + 2 * self.scale_runs[-1][1] == scales_offset:
            self.scale_runs[-1][1] += stop - start
        else:
            self.scale_runs.append([scales_offset, stop - start])


def can_be_bundled(codes: Output, scales: Output) -> bool:
    is_plain = codes.weight.stored.dtype == scales.dtype == "BF16" and not (
        codes.weight.is_computed or codes.transposed
    )
    return is_plain and len(codes.shape) == 2 and codes.shape[1] <= PART_ELEMENTS
