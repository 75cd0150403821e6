"""What a log's last lines say went wrong, by the table in failures.yaml."""

import functools
from dataclasses import dataclass
from pathlib import Path

import yaml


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
