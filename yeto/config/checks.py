"""The names of the preflight's checks, by which each can be skipped."""

from typing import Literal, get_args

from yeto.errors import BadInput, quoted, suggestion

Check = Literal[
    "cards",
    "health",
    "busy",
    "memory",
    "disk",
    "interface",
    "clock",
    "limits",
    "linger",
    "software",
    "versions",
    "rendezvous",
    "ports",
    "links",
    "store",
    "reward",
]
CHECKS: tuple[Check, ...] = get_args(Check)


def parse_checks(texts: list[str]) -> list[Check]:
    """As `--skip-check` takes them: repeated, or separated by commas."""
    by_name = {str(check): check for check in CHECKS}
    names = [name.strip().lower() for text in texts for name in text.split(",")]
    for name in names:
        if name not in by_name:
            raise BadInput(f"--skip-check {quoted(name)}: there is no such check. {suggestion(name, CHECKS)}")
    return [by_name[name] for name in names]
