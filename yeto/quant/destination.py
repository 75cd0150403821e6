"""A conversion's folder, which can be resumed or shared out, and looks like a model only once it is one.

A file is written under a `.partial` name and synced. Then it gets a receipt, and then its own name.
The config comes last, and the receipts go after it.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
from pathlib import Path
from typing import Any

from yeto.errors import BadInput, some
from yeto.quant.files.digest import content_digest
from yeto.quant.layout import Layout, OutputFile

_FORMAT_VERSION = 1
_RECEIPT = ".receipt"
_PARTIAL = ".partial"
_UNFINISHED = "UNFINISHED.yeto"


def fingerprint(layout: Layout, divide: str) -> str:
    """Tells conversions apart, on any machine: by the layout, the factors, and samples of every source file."""
    digest = hashlib.sha256(json.dumps([divide, layout.config], sort_keys=True).encode())
    for file in layout.files:
        digest.update(file.name.encode() + file.header)
    weights = [output.weight for output in layout.outputs]
    factors = {
        id(vector): vector for weight in weights if weight.fold for vector in (weight.fold.rows, weight.fold.columns)
    }
    for vector in factors.values():
        digest.update(b"" if vector is None else vector.tobytes())
    for path in dict.fromkeys(weight.stored.path for weight in weights):
        with path.open("rb", buffering=0) as source:
            size = os.fstat(source.fileno()).st_size
            for offset in range(0, size, max(size // 16, 4096)):
                digest.update(os.pread(source.fileno(), 4096, offset))
    return digest.hexdigest()


def _source_times(file: OutputFile) -> list[int]:
    return [path.stat().st_mtime_ns for path in dict.fromkeys(output.weight.stored.path for output, _ in file.outputs)]


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _read_note(path: Path) -> dict[str, Any]:
    try:
        note: dict[str, Any] = json.loads(path.read_text())
    except (OSError, ValueError):
        return {}
    if note.get("format_version") != _FORMAT_VERSION:
        raise BadInput(f"{path}: was written by another version of yeto. Finish with that version, or start afresh.")
    return note


class Destination:
    def __init__(self, folder: Path, layout: Layout, conversion: str) -> None:
        self.folder = folder
        self.layout = layout
        self.conversion = conversion

    def _write_note(self, name: str, **content: Any) -> None:
        scratch = self.folder / f"{name}.{os.urandom(4).hex()}{_PARTIAL}"
        scratch.write_text(json.dumps({"format_version": _FORMAT_VERSION, "conversion": self.conversion, **content}))
        scratch.replace(self.folder / name)

    def _ours(self) -> list[Path]:
        return [path for path in self.folder.iterdir() if path.name.endswith((_RECEIPT, _PARTIAL, _UNFINISHED))]

    def check(self) -> None:
        """Refuse a folder that holds anything but this same conversion."""
        if not self.folder.exists():
            return
        if not self.folder.is_dir():
            raise BadInput(f"{self.folder}: is a file. Name a new or empty folder.")
        present = sorted(path.name for path in self.folder.iterdir() if path.name != "lost+found")
        notes = [_read_note(path) for path in self._ours() if not path.name.endswith(_PARTIAL)]
        if any(note and note["conversion"] != self.conversion for note in notes):
            raise BadInput(
                f"{self.folder}: holds part of a conversion of another source, or with other options. "
                "Repeat that command to resume it, or remove the folder."
            )
        if not notes and any(not name.startswith(_UNFINISHED) for name in present):
            raise BadInput(f"{self.folder}: is not empty: it holds {some(present)}. Name a new or empty folder.")

    def begin(self, files: list[OutputFile]) -> None:
        existing = next(folder for folder in (self.folder, *self.folder.absolute().parents) if folder.exists())
        reusable = sum(path.stat().st_blocks * 512 for path in map(self.partial, files) if path.exists())
        needed = sum(file.size for file in files) - reusable
        free = shutil.disk_usage(existing).free
        if needed > free:
            raise BadInput(
                f"{self.folder}: too little disk: the result needs {needed:,} bytes, and {free:,} are free. "
                "Free some space, or share the work out with --shard."
            )
        self.folder.mkdir(parents=True, exist_ok=True)
        self._write_note(_UNFINISHED)

    def partial(self, file: OutputFile) -> Path:
        return self.folder / (file.name + _PARTIAL)

    def claim(self, file: OutputFile, held: contextlib.ExitStack) -> None:
        """Keep a second run of the same command out of the file, until `held` closes."""
        handle = held.enter_context(self.partial(file).open("ab"))
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInput(f"{self.partial(file)}: another conversion is writing it. Wait for that one.") from None
        except OSError:
            pass  # a mount without locks

    def commit(self, file: OutputFile, *, with_digest: bool) -> None:
        """A file that may travel to another machine gets a digest."""
        digest = content_digest(self.partial(file)) if with_digest else None
        _sync(self.partial(file))
        (self.folder / file.name).unlink(missing_ok=True)
        self._write_note(file.name + _RECEIPT, digest=digest, source_times=_source_times(file))
        self.partial(file).replace(self.folder / file.name)

    def fault(self, file: OutputFile, *, resuming: bool) -> str | None:
        """Why the file does not count as written."""
        path = self.folder / file.name
        receipt = _read_note(self.folder / (file.name + _RECEIPT))
        if not path.is_file() or not receipt:
            return f"lacks its {_RECEIPT} file" if path.is_file() else "is missing"
        if resuming and receipt["source_times"] != _source_times(file):
            return "is older than its source"
        with path.open("rb") as written:
            if path.stat().st_size != file.size or written.read(len(file.header)) != file.header:
                return "is truncated or damaged"
        return "is damaged" if receipt["digest"] and receipt["digest"] != content_digest(path) else None

    def finish(self) -> None:
        for name, content in self.layout.small_files().items():
            scratch = self.folder / (name + _PARTIAL)
            scratch.parent.mkdir(exist_ok=True)
            scratch.write_bytes(content)
            _sync(scratch)
            scratch.replace(self.folder / name)
        _sync(self.folder)
        for path in sorted(self._ours(), key=lambda path: path.name == _UNFINISHED):
            path.unlink()

    def discard(self) -> None:
        for path in [*(self.folder / file.name for file in self.layout.files), *self._ours()]:
            path.unlink(missing_ok=True)
