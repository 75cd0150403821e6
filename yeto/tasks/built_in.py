"""The built-in rewards. Each has verl's signature."""

import math
import re
from collections.abc import Callable
from typing import Any

from yeto.tasks.numbers import ambiguity, as_written
from yeto.tasks.numbers import last_number as last_number

_GSM8K_TAIL = 300


def exact_number(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any] | None = None
) -> float:
    """1 if the answer's last number equals the truth's last number, so a worked GSM8K solution serves as the truth."""
    truth = last_number(as_written(ground_truth))
    if truth is None:
        raise ValueError(f"exact_number needs a number in the row's answer, and {str(ground_truth)[:80]!r} has none")
    return float(last_number(solution_str) == truth)


def _gsm8k_truth(ground_truth: Any) -> str:
    """The number, or a worked solution that ends in it."""
    return as_written(ground_truth).rpartition("####")[2].strip().replace(",", "")


def gsm8k(data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any] | None = None) -> float:
    """verl's strict mode: the last `#### N` near the end, compared as text."""
    numbers = re.findall(r"#### (-?[0-9.,]+)", solution_str[-_GSM8K_TAIL:])
    return float(bool(numbers) and numbers[-1].replace(",", "") == _gsm8k_truth(ground_truth))


def gsm8k_flexible(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any] | None = None
) -> float:
    return exact_number(data_source, solution_str[-_GSM8K_TAIL:], _gsm8k_truth(ground_truth))


def last_boxed(text: str) -> str | None:
    openings = list(re.finditer(r"\\boxed\s*\{", text))
    if not openings:
        return None
    depth = 1
    inside = text[openings[-1].end() :]
    for brace in re.finditer(r"\\.|[{}]", inside):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return inside[: brace.start()]
    return None


def boxed_math(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any] | None = None
) -> float:
    """1 if math-verify finds the last `\\boxed{}` equal to the truth."""
    from math_verify import parse, verify

    answer = last_boxed(solution_str)
    truth = last_boxed(str(ground_truth)) or as_written(ground_truth).strip("$ ")
    return float(answer is not None and verify(*(parse(f"\\boxed{{{expression}}}") for expression in (truth, answer))))


def geometry3k(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any] | None = None
) -> dict[str, float]:
    """verl's mix. The format is a closed `<think>` at the very start, and a box after it."""
    accuracy = boxed_math(data_source, solution_str, ground_truth)
    (thought, closed, rest) = solution_str.partition("</think>")
    format = float(thought.startswith("<think>") and bool(closed) and last_boxed(rest) is not None)
    return {"score": 0.9 * accuracy + 0.1 * format, "acc": accuracy, "format": format}


BUILT_IN: dict[str, Callable[..., Any]] = {
    **{reward.__name__: reward for reward in (exact_number, gsm8k, gsm8k_flexible, boxed_math, geometry3k)},
    "gsm8k_strict": gsm8k,
}
NEED_MATH_VERIFY = {"boxed_math", "geometry3k"}
PAY_FOR_THINKING = {"geometry3k"}
BY_SOURCE = {
    "openai/gsm8k": "gsm8k",
    "hiyouga/geometry3k": "geometry3k",
    **dict.fromkeys(("lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "HuggingFaceH4/MATH-500"), "boxed_math"),
}
"""What `reward: auto` selects."""


def truth_problem(reward: str, truth: Any) -> str | None:
    """Why a built-in reward cannot read this truth, or may misread it."""
    if type(truth) is int or (isinstance(truth, str) and truth.isascii() and truth.isdigit()):
        return None
    if isinstance(truth, bool | list | dict) or (isinstance(truth, float) and not math.isfinite(truth)):
        return "is not one number"
    text = as_written(truth)
    if reward in NEED_MATH_VERIFY:
        return "may have a decimal comma" if re.fullmatch(r"-?[0-9.]+,[0-9]{1,2}", text.strip()) else None
    if reward.startswith("gsm8k"):
        text = text.rpartition("####")[2]
    if last_number(text) is None:
        return "has no number"
    if BUILT_IN[reward] is gsm8k and not re.fullmatch(r"-?[0-9.,]+", text.strip()):
        return "is not a plain number, which no answer could equal as text"
    return ambiguity(text)
