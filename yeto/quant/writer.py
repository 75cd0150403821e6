"""Writes a layout's files. Each thread reads, converts and writes small pieces, so the three overlap."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from yeto.errors import BadInput
from yeto.quant.files.tensor_file import DTYPES, Array, all_finite, write_at
from yeto.quant.grid import Divide
from yeto.quant.layout import Output, OutputFile
from yeto.quant.native.bundles import BUNDLE_ELEMENTS, PART_ELEMENTS, MatrixBundle, can_be_bundled

_PIECE_ELEMENTS = 1 << 19
"""Small enough that a piece is still in the cache when the next stage reads it."""
_TRANSPOSED_PIECE_ELEMENTS = 1 << 23
"""Every piece of a transposed matrix reads the whole matrix."""
_BF16_INFINITY = 0x7F80
_BF16_MINUS_INFINITY = 0xFF80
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
    elif output.transposed:
        total = weight.columns
        step = max(1, elements // weight.rows)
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
        from yeto.quant.native.kernel import (
            quantize_rows,  # a trainer renders only carried values, and its node has no numba
        )

        if output.transposed:
            codes, _ = quantize_rows(weight.read(0, weight.rows), output.bits, divide)
            return np.ascontiguousarray(codes.T[piece.start : piece.stop]), None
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


def _carried_bits(piece: Piece, scratch: Array) -> Array | None:
    """Finite BF16 values that stay as they are, or are widened to F32. Anything else is left to `render`."""
    output = piece.output
    weight = output.weight
    is_plain = weight.stored.dtype == "BF16" and weight.name == weight.stored.name and not weight.is_computed
    if output.holds != "values" or not is_plain or output.dtype not in ("BF16", "F32"):
        return None
    bits = weight.stored._replace(dtype="U16").read(piece.start, piece.stop - piece.start, scratch)
    if bits.view(np.int16).max() >= _BF16_INFINITY or bits.max() >= _BF16_MINUS_INFINITY:
        return None
    return bits if output.dtype == "BF16" else bits.astype(np.uint32) << 16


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

    def _pieces(self) -> Iterator[Piece | MatrixBundle]:
        bundle = None
        for output, offset in self.file.outputs:
            scales = self.placed.get(f"{output.name}_scale") if output.holds == "codes" else None
            if scales and can_be_bundled(output, scales[0]):
                rows, columns = output.shape
                step = PART_ELEMENTS // columns
                for start in range(0, rows, step):
                    if not (bundle and bundle.takes(offset + start * columns, output.bits)):
                        if bundle:
                            yield bundle
                        bundle = MatrixBundle(offset + start * columns, output.bits)
                    bundle.add(output, start, min(start + step, rows), scales[1] + 2 * start)
            elif output.transposed:  # any part of it needs every row's scale
                yield Piece(output, 0, output.shape[0])
            elif output.holds != "scales" or not self._comes_with_codes(output):
                yield from pieces(output, _TRANSPOSED_PIECE_ELEMENTS if output.weight.transposed else _PIECE_ELEMENTS)
        if bundle:
            yield bundle

    def _comes_with_codes(self, scales: Output) -> bool:
        codes = self.placed.get(scales.name.removesuffix("_scale"))
        return codes is not None and not codes[0].transposed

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
        scratch = np.empty(max(5 * _PIECE_ELEMENTS, 2 * PART_ELEMENTS + BUNDLE_ELEMENTS), np.uint8)
        try:
            with contextlib.ExitStack() as files:
                open_source = functools.cache(lambda path: files.enter_context(path.open("rb", buffering=0)).fileno())
                while not self.cancelled:
                    with self.lock:
                        work = next(self.queue, None)
                    if work is None:
                        return
                    if isinstance(work, MatrixBundle):
                        self._write_bundle(descriptor, work, scratch, open_source)
                    else:
                        self._write_piece(descriptor, work, scratch)
        except BaseException:
            self.cancelled = True
            raise

    def _write_bundle(
        self, descriptor: int, bundle: MatrixBundle, scratch: Array, open_source: Callable[[Path], int]
    ) -> None:
        from yeto.quant.native.kernel import quantize_matrices

        matrices = []
        for output, start, stop in bundle.parts:
            stored = output.weight.stored
            columns = output.shape[1]
            offset = stored.offset + 2 * (output.weight.first_stored_row + start) * columns
            matrices.append((open_source(stored.path), offset, stop - start, columns))
        values = scratch[: 2 * PART_ELEMENTS]
        codes = scratch[-bundle.elements :]
        scales = np.empty(sum(rows for _, rows in bundle.scale_runs), np.uint16)
        if quantize_matrices(np.array(matrices, np.int64), values, codes, scales, bundle.bits, self.divide) < len(
            matrices
        ):
            for part in bundle.parts:  # one at a time, which names the cause
                self._write_piece(descriptor, Piece(*part), scratch)
            return
        write_at(descriptor, codes, bundle.offset)
        start = 0
        for offset, rows in bundle.scale_runs:
            write_at(descriptor, scales[start : start + rows], offset)
            start += rows
        self._count(descriptor, codes.nbytes + scales.nbytes, bundle.offset)

    def _write_piece(self, descriptor: int, piece: Piece, scratch: Array) -> None:
        data = _carried_bits(piece, scratch)
        scales = None
        if data is None:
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
        self._count(descriptor, written, offset)

    def _count(self, descriptor: int, written: int, offset: int) -> None:
        with self.lock:
            self.advance(written)
            self.unflushed += written
            flush = self.unflushed if self.unflushed >= _FLUSH_BYTES else 0
            self.unflushed -= flush
        if flush and hasattr(os, "posix_fadvise"):
            # This starts the write-back now. The kernel would wait until gigabytes were dirty.
            os.posix_fadvise(descriptor, max(0, offset - flush), min(flush, offset), os.POSIX_FADV_DONTNEED)
