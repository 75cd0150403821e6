"""Cuts a layout into blocks."""

from typing import NamedTuple

import numpy as np

from yeto.exchange.releases.manifest import MAX_BLOCK_BYTES, Blocks, FileBlocks
from yeto.quant.files.tensor_file import ITEM_BYTES, Array
from yeto.quant.layout import Layout
from yeto.quant.writer import Piece, pieces


class Block(NamedTuple):
    content: Piece | Array
    """Part of a tensor, or else the bytes of a header or a small file."""
    size: int
    width: int

    @property
    def holds_codes(self) -> bool:
        return isinstance(self.content, Piece) and self.content.output.holds == "codes"


def _literal(data: bytes) -> list[Block]:
    parts = (
        np.frombuffer(data, np.uint8)[start : start + MAX_BLOCK_BYTES] for start in range(0, len(data), MAX_BLOCK_BYTES)
    )
    return [Block(part, part.size, 1) for part in parts]


class BlockLayout:
    def __init__(self, layout: Layout) -> None:
        by_file = {name: _literal(content) for name, content in layout.small_files().items()}
        for file in layout.files:
            by_file[file.name] = _literal(file.header)
            for output, _ in file.outputs:
                width = ITEM_BYTES[output.dtype]
                unit = output.shape[-1] if output.holds == "codes" else width
                for piece in pieces(output, MAX_BLOCK_BYTES // width):
                    by_file[file.name].append(Block(piece, (piece.stop - piece.start) * unit, width))
        self.blocks = [block for blocks in by_file.values() for block in blocks]
        files = [
            {"name": name, "blocks": [(block.size, block.width) for block in blocks]}
            for name, blocks in by_file.items()
        ]
        self.record = Blocks(files=[FileBlocks.model_validate(file) for file in files])

    def owners(self, ranks: int) -> list[int]:
        """The rank that publishes each block. Each goes to the one with the fewest bytes so far."""
        loads = np.zeros(ranks, np.int64)
        owners = []
        for block in self.blocks:
            owners.append(int(loads.argmin()))
            loads[owners[-1]] += block.size
        return owners


def as_bytes(values: Array) -> Array:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)
