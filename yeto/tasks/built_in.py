"""The built-in rewards. Each has verl's signature."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

# A minus right after a digit or a letter is a subtraction or a hyphen, and no sign.
_NUMBER = re.compile(r"(?:(?<![0-9A-Za-z)])-)?(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?")


def last_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(text.replace("\u2212", "-"))
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def exact_number(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any] | None = None
) -> float:
    """1 if the answer's last number equals the truth's last number, so a worked GSM8K solution serves as the truth."""
    truth = Decimal(str(ground_truth)) if type(ground_truth) in (int, float) else last_number(str(ground_truth))
    if truth is None:
        raise ValueError(f"exact_number needs a number in the row's answer, and {str(ground_truth)[:80]!r} has none")
    return float(last_number(solution_str) == truth)


BUILT_IN: dict[str, Callable[..., float]] = {"exact_number": exact_number}
