"""What a log's last lines say went wrong, by the table in failures.yaml."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

import yaml

from yeto.errors import last_lines
from yeto.processes import FINAL_WORD, RETRY_WORD

_ERROR_START = re.compile(rf"^(\S+ ({FINAL_WORD}|{RETRY_WORD}): |.*Traceback \(most recent call last\))", re.MULTILINE)
_PYTHON_ERROR_STATUSES = (1, 2)
"""Of an uncaught exception, and of a bad argument."""


@dataclass(frozen=True)
class Signature:
    text: list[str]
    kind: str
    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"The likely cause: {self.cause}. {self.remedy}."


@functools.cache
def signatures() -> list[Signature]:
    rows = yaml.safe_load(Path(__file__).with_name("failures.yaml").read_text(encoding="utf-8"))
    return [Signature(**row) for row in rows]


def diagnose(log: str) -> Signature | None:
    return next((signature for signature in signatures() if any(text in log for text in signature.text)), None)


def _final_error(log: str) -> str:
    """The error that a process ended with, and the earlier ones that it names as its cause."""
    starts = [match.start() for match in _ERROR_START.finditer(log)]
    if not starts:
        return last_lines(log, 1)
    start = starts.pop()
    error = log[start:]
    while starts and _has_earlier_cause(error, before=log[:start]):
        error = log[starts[-1] : start]
        start = starts.pop()
    return log[start:]


def _has_earlier_cause(error: str, before: str) -> bool:
    signature = diagnose(error)
    follows_another_rank = signature is not None and signature.kind == "follow-on"
    return follows_another_rank or "root cause above" in error or "was the direct cause" in last_lines(before, 2)


def diagnose_exit(log: str, status: int | None) -> Signature | None:
    """Why a process ended with `status`, which is None for one that hung.

    A `config` fault fails the run, so it counts only in the final error: libraries print such text as warnings too.
    Drivers report faults of hardware anywhere in the log.
    """
    final_error = _final_error(log) if status in _PYTHON_ERROR_STATUSES else ""
    for signature in signatures():
        searched = final_error if signature.kind == "config" else log
        if any(text in searched for text in signature.text):
            return signature
    return None
