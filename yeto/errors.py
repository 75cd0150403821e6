"""The errors that reach a user as one message and an exit status."""

import difflib
from collections.abc import Iterable


class YetoError(Exception):
    """A run or a check failed."""

    exit_status = 1
    is_final = True
    """Whether a worker that is started again would meet it again."""


class BadInput(YetoError):
    """Something that the user wrote or named is wrong."""

    exit_status = 2


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or else all of them."""
    by_lower = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(word[:100].lower(), by_lower, n=1)
    return f"Did you mean {by_lower[near[0]]!r}?" if near else f"Use one of: {', '.join(by_lower.values())}."


def quoted(value: object, limit: int = 80) -> str:
    """A user's value as a message shows it: escaped, and cut short."""
    text = repr(value)
    return text if len(text) <= limit else text[:limit] + "..."


def some(names: Iterable[object], limit: int = 5) -> str:
    """The first few names, and a count of the rest."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest


def last_lines(text: str, count: int = 20) -> str:
    return "\n".join(line[:500] for line in text.strip().splitlines()[-count:])
