"""How a harness's episode ended."""

import json
import signal
from dataclasses import dataclass
from typing import Any

from yeto.tasks.workers.function_worker import BadResult, excerpt, scores_in

_LONGEST_RESULT = 1 << 20
_ERROR_TAIL = 600


@dataclass
class Ending:
    scores: dict[str, float] | None = None
    """`score`, and any other numbers. None if the harness gave none."""
    failure: dict[str, Any] | None = None
    """The arguments of CallFailed. It may have `scores` too."""
    no_reward: str | None = None
    """Why a Harbor task's tests gave none, and it scores 0."""
    exit_code: int | None = None
    """Of a process that has not said more."""
    sandbox_fault: str | None = None
    was_stopped: bool = False
    """Whether yeto ended it, at a limit."""
    own_s: float = 0
    """The agent's time, without its waits for the model."""


def scores_if_any(result: Any) -> dict[str, float] | None:
    """Read what a function has returned, or a command has written. With None, the job's reward scores the episode."""
    return None if result is None else scores_in(result)


def _written_result(text: str) -> Any:
    """JSON, or a number as any program prints it, such as bc's `.5`."""
    try:
        return float(text)
    except ValueError:
        return json.loads(text)


def _exit_failure(exit_code: int, errors: str) -> dict[str, Any]:
    number = exit_code - 128 if exit_code > 0 else -exit_code
    meaning = f" ({signal.strsignal(number)})" if 0 < number < signal.NSIG else ""
    error = f"it ended with status {exit_code}{meaning}. {errors[-_ERROR_TAIL:].strip()}".strip()
    return {"error": error, "was_cut_off": not 0 < exit_code < 128}


def command_ending(exit_code: int, errors: str, result: bytes | None) -> Ending:
    """A result counts whatever the exit status, since a script may well end on a failing test."""
    failure = _exit_failure(exit_code, errors) if exit_code else None
    if result and result.strip():
        text = result[:_LONGEST_RESULT].decode("utf-8-sig", errors="replace")
        try:
            return Ending(scores=scores_if_any(_written_result(text)), failure=failure)
        except (ValueError, RecursionError, BadResult):
            return Ending(failure={"error": f"YETO_RESULT holds {excerpt(text)}, and not a number or a `score`"})
    return Ending(failure=failure)
