"""Writes a layout's files. Each thread reads, converts and writes small pieces, so the three overlap."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from yeto.errors import BadInput
from yeto.quant.grid import Divide
from yeto.quant.layout import Output, OutputFile
from yeto.quant.tensor_file import DTYPES, Array, all_finite, write_at

_PIECE_ELEMENTS = 1 << 19
"""Small enough that a piece is still in the cache when the next stage reads it."""
_TRANSPOSED_PIECE_ELEMENTS = 1 << 23
"""Every piece of a transposed matrix reads the whole matrix."""
_MAX_THREADS = 16
_FLUSH_BYTES = 32 << 20


class NotFinite(BadInput):
    """A source holds a value that no grid can take."""


class Piece(NamedTuple):
    """Rows of codes or scales, or else elements of values."""

    output: Output
    start: int
    stop: int


def pieces(output: Output, elements: int) -> Iterator[Piece]:
    """Cut a tensor into pieces of about `elements` values. Codes and scales are cut between rows."""
    weight = output.weight
    if output.holds == "values":
        total = weight.elements
        step = elements
    else:
        total = weight.rows
        step = max(1, elements // weight.columns)
    return (Piece(output, start, min(start + step, total)) for start in range(0, total, step))


def render(piece: Piece, divide: Divide, scratch: Array | None = None) -> tuple[Array, Array | None]:
    """The piece's bytes, and for codes their scales too. `scratch` is a byte buffer that they may lie in."""
    output = piece.output
    weight = piece.output.weight
    try:
        if output.holds == "values":
            with np.errstate(over="ignore"):
                values = weight.read_elements(piece.start, piece.stop, scratch).astype(DTYPES[output.dtype], copy=False)
            if not all_finite(values):
                raise ValueError
            return values, None
        from yeto.quant.kernel import quantize_rows  # a trainer renders only carried values, and its node has no numba

        values = weight.read(piece.start, piece.stop, scratch)
        fits = scratch is not None and values.size * (DTYPES[weight.stored.dtype].itemsize + 1) <= scratch.size
        buffer = scratch[-values.size :].view(np.int8).reshape(values.shape) if scratch is not None and fits else None
        codes, scales = quantize_rows(values, output.bits, divide, buffer)
    except ValueError:
        raise NotFinite(
            f"{weight.stored.path}: {weight.stored.name} holds NaN or infinity, or overflows {output.dtype}. "
            "Training has diverged: convert an earlier checkpoint."
        ) from None
    return (codes, scales) if output.holds == "codes" else (scales.astype(DTYPES[output.dtype]), None)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class FileWriter:
    def __init__(self, file: OutputFile, divide: Divide, advance: Callable[[int], None]) -> None:
        self.file = file
        self.divide = divide
        self.advance = advance
        self.placed = {output.name: (output, offset) for output, offset in file.outputs}
        self.lock = threading.Lock()
        self.cancelled = False
        self.unflushed = 0
        self.queue = self._pieces()

    def _pieces(self) -> Iterator[Piece]:
        for output, _ in self.file.outputs:
            if output.holds != "scales" or output.name.removesuffix("_scale") not in self.placed:
                yield from pieces(output, _TRANSPOSED_PIECE_ELEMENTS if output.weight.transposed else _PIECE_ELEMENTS)

    def write(self, path: Path) -> None:
        """Leaves the file in the page cache, on its way to the disk."""
        threads = min(usable_cores() + 1, _MAX_THREADS)  # the extra one computes while another waits for the disk
        with path.open("wb") as file, ThreadPoolExecutor(threads) as pool:
            write_at(file.fileno(), self.file.header, 0)
            file.truncate(self.file.size)
            try:
                for worker in [pool.submit(self._work, file.fileno()) for _ in range(threads)]:
                    worker.result()
            finally:
                self.cancelled = True

    def _work(self, descriptor: int) -> None:
        scratch = np.empty(5 * _PIECE_ELEMENTS, np.uint8)
        try:
            while not self.cancelled:
                with self.lock:
                    piece = next(self.queue, None)
                if piece is None:
                    return
                self._write_piece(descriptor, piece, scratch)
        except BaseException:
            self.cancelled = True
            raise

    def _write_piece(self, descriptor: int, piece: Piece, scratch: Array) -> None:
        data, scales = render(piece, self.divide, scratch)
        unit = data.nbytes // (piece.stop - piece.start)
        offset = self.placed[piece.output.name][1] + piece.start * unit
        write_at(descriptor, data, offset)
        written = data.nbytes
        if scales is not None and f"{piece.output.name}_scale" in self.placed:
            scale_output, scale_offset = self.placed[f"{piece.output.name}_scale"]
            scales = scales.astype(DTYPES[scale_output.dtype], copy=False)
            write_at(descriptor, scales, scale_offset + piece.start * scales.itemsize)
            written += scales.nbytes
        with self.lock:
            self.advance(written)
            self.unflushed += written
            flush = self.unflushed if self.unflushed >= _FLUSH_BYTES else 0
            self.unflushed -= flush
        if flush and hasattr(os, "posix_fadvise"):
            # This starts the write-back now. The kernel would wait until gigabytes were dirty.
            os.posix_fadvise(descriptor, max(0, offset - flush), min(flush, offset), os.POSIX_FADV_DONTNEED)
