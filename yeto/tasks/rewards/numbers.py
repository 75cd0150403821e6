"""Numbers as models and spreadsheets write them. The notation is found here, and `decimal` and `fractions` read it."""

import re
from decimal import Decimal
from fractions import Fraction
from typing import Any

Number = Decimal | Fraction

_PLAIN = r"(?:(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|(?<![0-9A-Za-z.])\.[0-9]+)"
_UNSIGNED = rf"{_PLAIN}(?:[eE][-+]?[0-9]{{1,3}}(?![0-9]))?"
_POWER = r"-?[0-9]{1,3}(?![0-9])"
_NUMBER = re.compile(
    # A minus right after a digit or a letter is a subtraction or a hyphen, and no sign.
    rf"(?P<minus>(?<![0-9A-Za-z)])-[$€£¥]?)?(?P<value>{_UNSIGNED})"
    rf"(?:\^(?P<power>{_POWER}))?(?:/(?P<divisor>-?{_UNSIGNED})(?:\^(?P<divisors_power>{_POWER}))?)?"
)
_TO_PLAIN_TEXT = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        ("\u2212", "-"),
        (r"\\\$", "$"),
        (r"(?<=[0-9])(?:\{,\}|,?\\[,!])(?=[0-9]{3}(?![0-9]))", ","),
        (r"\^\{\+?(-?[0-9]+)\}", r"^\1"),
        (r"(?<=[0-9])\s*(?:\\times|\\cdot|[\u00d7*x])\s*10\^(-?[0-9]{1,3})(?![0-9])", r"e\1"),
        (r"\\[dt]?frac\s*\{\s*([^{}\s]+)\s*\}\s*\{\s*([^{}\s]+)\s*\}", r"\1/\2"),
        (r"(?<=[A-Za-z}])\^-?[0-9]+", ""),  # the power of a unit
    )
]
_INSIDE = re.compile(r"(?:[_^]\{?|\\sqrt\s*\{?|\}\{|\u221a)$")
_FACTOR = re.compile(r"\s*(?:\\pi\b|\u03c0)")
_MOST_DIGITS = 200
"""Exact arithmetic on a model's endless row of digits would take minutes."""


def _last_match(text: str) -> re.Match[str] | None:
    for pattern, replacement in _TO_PLAIN_TEXT:
        text = pattern.sub(replacement, text)
    matches = list(_NUMBER.finditer(text))
    return matches[-1] if matches else None


def _value_of(match: re.Match[str]) -> Number | None:
    value: Number = Decimal(match["value"].replace(",", ""))
    if match["divisor"] or match["power"]:
        if len(match[0]) > _MOST_DIGITS:
            return None
        try:
            divisor = Fraction((match["divisor"] or "1").replace(",", "")) ** int(match["divisors_power"] or 1)
            value = Fraction(value) ** int(match["power"] or 1) / divisor
        except ZeroDivisionError:
            return None
    if not match["minus"]:
        return value
    return value.copy_negate() if isinstance(value, Decimal) else -value


def last_number(text: str) -> Number | None:
    match = _last_match(text)
    return _value_of(match) if match else None


def as_written(truth: Any) -> str:
    """A truth as text. A number from a column of floats loses its `.0` and its exponent."""
    if type(truth) is not float:
        return str(truth)
    return format(Decimal(repr(truth)), "f").removesuffix(".0")


def ambiguity(text: str) -> str | None:
    """Why a person may have meant another number than the last one that is read."""
    if re.fullmatch(r"\s*#[A-Z/0]+[!?]?\s*", text):
        return "is a spreadsheet's error"
    if re.fullmatch(r"\s*\([0-9.,]+\)\s*", text):
        return "may be a negative number in an accountant's brackets"
    if re.fullmatch(r"\s*[0-9.,]+-\s*", text):
        return "may be a negative number with its minus at the end"
    match = _last_match(text)
    if match and re.search(r"[0-9][,.]$", match.string[: match.start()]):
        return "may have a decimal comma"
    if match and (_INSIDE.search(match.string[: match.start()]) or _FACTOR.match(match.string[match.end() :])):
        return "is an expression, of which only the last number would count"
    return None
