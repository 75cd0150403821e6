"""Text files as people save them."""

import json
from pathlib import Path

from yeto.errors import BadInput


def encoding_of(start: bytes) -> str:
    """The encoding of a file that begins with `start`: UTF-8, 16 or 32, with or without a byte-order mark."""
    return json.detect_encoding(start)


def script_fault(path: Path) -> str | None:
    """Why Linux could not start the script. It would look for an interpreter whose name ends in a carriage return."""
    with path.open("rb") as file:
        first_line = file.readline(1024)
    is_binary = b"\0" in first_line
    if first_line.endswith(b"\r\n") and not is_binary:
        return "has Windows line ends, with which it cannot run. Save it with Unix ones"
    return None


def read_text(path: Path, limit_mib: int, *, lenient: bool = False) -> str:
    """The file's text, with Unix line ends and no byte-order mark. `lenient` lets bytes that are no text pass."""
    try:
        with path.open("rb") as file:
            data = file.read((limit_mib << 20) + 1)
    except (OSError, ValueError) as error:
        raise BadInput(f"{path}: cannot be read: {getattr(error, 'strerror', error)}. Check the path.") from None
    if len(data) > limit_mib << 20:
        raise BadInput(f"{path}: is larger than the limit of {limit_mib} MiB. Check that it is the right file.")
    try:
        text = data.decode(encoding_of(data), "replace" if lenient else "strict")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}:{line}: is not UTF-8 or UTF-16 text. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
