"""`requant`: from an unquantized checkpoint to a compressed-tensors one."""

import contextlib
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar, cast

from yeto.errors import BadInput, YetoError, some
from yeto.families import Scheme
from yeto.quant.coverage import Coverage, coverage_of
from yeto.quant.destination import Destination, fingerprint
from yeto.quant.grid import WEIGHT_BITS, Divide
from yeto.quant.hubs.download import locate
from yeto.quant.layout import Layout, OutputFile
from yeto.quant.quantization_config import engine_warning
from yeto.quant.source import Source
from yeto.quant.template import template_layout
from yeto.quant.writer import FileWriter, NotFinite

FormatT = TypeVar("FormatT", bound=str)
Progress = Callable[[int, int], None]
"""Called with the bytes written so far, and the bytes to write."""


@dataclass(frozen=True)
class Conversion:
    destination: Path
    scheme: str
    complete: bool
    """False after one shard's share: `finalize` is still to come."""
    tensors: int
    quantized: int
    files_written: list[str]
    files_resumed: list[str]
    bytes_written: int
    carried: list[str]
    seconds: float
    warning: str | None
    """That no vLLM loads the result."""
    quantized_bytes: int = 0
    left: int = 0
    """The tensors that are not quantized."""
    left_bytes: int = 0
    coverage: Coverage | None = None


def plan_layout(source: Source, scheme: Scheme | None, template: Path | None) -> Layout:
    if template is None:
        return source.quantized_layout(scheme or "w4a8")
    layout = template_layout(source, template)
    if scheme not in (None, layout.format):
        raise BadInput(f"{template}: is a {layout.format} template, but {scheme} is asked for. Drop one of the two.")
    return layout


def release_layouts(source: Source, formats: Sequence[FormatT], template: Path | None) -> dict[FormatT, Layout]:
    """The layout of each format. The template governs the one that it is in."""
    templated = template_layout(source, template) if template else None
    if templated and templated.format not in formats:
        raise BadInput(f"{template}: is a {templated.format} template, and no release has that format. Remove it.")

    def layout(format: str) -> Layout:
        if templated and templated.format == format:
            return templated
        return source.unquantized_layout() if format == "bf16" else source.quantized_layout(cast(Scheme, format))

    return {format: layout(format) for format in formats}


def share(files: list[OutputFile], index: int, count: int) -> list[OutputFile]:
    """One machine's files, balanced by size. Index `count` is index 0, so machines may count from 0 or from 1."""
    if count < 1 or not 0 <= index <= count:
        raise BadInput(f"There is no shard {index}/{count}. Write I/N, with I from 0 to N-1, or from 1 to N.")
    loads = [0] * min(count, len(files))
    mine = []
    for file in sorted(files, key=lambda file: -file.size):
        lightest = loads.index(min(loads))
        loads[lightest] += file.size
        if lightest == index % count:
            mine.append(file)
    return sorted(mine, key=lambda file: file.name)


def requant(
    source: str | Path,
    destination: str | Path,
    *,
    scheme: Scheme | None = None,
    template: str | Path | None = None,
    awq: str | Path | None = None,
    divide: Divide = "fp32",
    shard: tuple[int, int] | None = None,
    finalize: bool = False,
    progress: Progress | None = None,
    warn: Callable[[str], None] | None = None,
) -> Conversion:
    """Convert `source`, a folder or a hub name. The scheme is the template's, or else `w4a8`.

    With `shard=(i, n)`, write only that share of the files. With `finalize`, write none, but check them all and
    complete the folder. Repeating an interrupted call resumes it. `warn` hears each warning at once.
    """
    started = time.monotonic()
    if scheme not in (None, *WEIGHT_BITS) or divide not in ("fp32", "bf16"):
        raise BadInput(
            f"The scheme must be w4a8, w8a8 or fp8, and the division fp32 or bf16; got {scheme!r} and {divide!r}."
        )
    if shard and finalize:
        raise BadInput("--finalize comes after every --shard has finished. Run it on its own.")
    folder = Path(destination).expanduser()
    origin = locate(source)
    if origin.resolve() in (folder.resolve(), *folder.resolve().parents):
        raise BadInput(f"{folder}: is the source, or inside it. Name a folder elsewhere.")
    try:
        opened = Source.open(origin, Path(awq).expanduser() if awq else None)
        layout = plan_layout(opened, scheme, locate(template) if template else None)
        target = Destination(folder, layout, fingerprint(layout, divide))
        target.check()
        coverage = coverage_of(layout)
        quantizes_experts = any(".experts." in kind.name for kind in coverage.quantized)
        warning = None if quantizes_experts else engine_warning({}, layout.format)
        for text in (warning, coverage.warning):
            if text and warn:
                warn(text)
        mine = [] if finalize else share(layout.files, *(shard or (0, 1)))
        todo = [file for file in mine if target.fault(file, resuming=True)]
        if finalize:
            _require_all_files(target)
        else:
            _write(target, todo, divide, progress, shared=shard is not None)
        if not shard:
            target.finish()
    except OSError as error:
        raise BadInput(
            f"{error.filename or folder}: {error.strerror}. Check the path, its permissions and the free disk space; "
            "the same command then resumes."
        ) from None
    written = [file.name for file in todo]
    return Conversion(
        destination=folder,
        scheme=layout.format,
        complete=not shard,
        tensors=len(layout.outputs),
        quantized=sum(kind.tensors for kind in coverage.quantized),
        files_written=written,
        files_resumed=[file.name for file in mine if file.name not in written],
        bytes_written=sum(file.size for file in todo),
        carried=layout.carried,
        seconds=time.monotonic() - started,
        warning=warning,
        quantized_bytes=sum(kind.bytes for kind in coverage.quantized),
        left=sum(kind.tensors for kind in coverage.left),
        left_bytes=sum(kind.bytes for kind in coverage.left),
        coverage=coverage,
    )


def _require_all_files(target: Destination) -> None:
    faults = []
    for file in target.layout.files:
        fault = target.fault(file, resuming=False)
        if fault:
            faults.append(f"{file.name} {fault}")
    if faults:
        raise YetoError(
            f"{target.folder}: cannot be finalized: {some(faults)}. "
            "Run every shard, and bring its files and receipts here."
        )


def _write(
    target: Destination, files: list[OutputFile], divide: Divide, progress: Progress | None, shared: bool
) -> None:
    target.begin(files)
    done = 0
    total = sum(file.size for file in files)

    def advance(amount: int) -> None:
        nonlocal done
        done += amount
        if progress:
            progress(done, total)

    def commit(file: OutputFile, claim: contextlib.ExitStack) -> None:
        with claim:
            target.commit(file, with_digest=shared)

    try:
        # One file is synced while the next is written.
        with ThreadPoolExecutor(1) as committer:
            previous = None
            for file in files:
                with contextlib.ExitStack() as claim:
                    target.claim(file, claim)
                    advance(len(file.header))
                    FileWriter(file, divide, advance).write(target.partial(file))
                    if previous:
                        previous.result()
                    previous = committer.submit(commit, file, claim.pop_all())
            if previous:
                previous.result()
    except NotFinite:
        if not shared:
            target.discard()  # nothing can be resumed from this source, and leftovers would block the next one
        raise
