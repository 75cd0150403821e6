"""Whether the words beside two numbers name the same unit."""

import re

_SPELLINGS = """
    millimeter mm millimetre, centimeter cm centimetre, meter m metre, kilometer km kilometre,
    inch in inches, foot ft feet, yard yd, mile mi,
    milligram mg, gram g, kilogram kg, ounce oz, pound lb,
    milliliter ml millilitre, liter l litre, gallon gal,
    millisecond ms, second s sec, minute min, hour h hr, day d, week wk, month mo, year yr,
    degree deg, radian rad, dollar usd, cent, square sq, cubic cu, thousand, million, billion, trillion
"""
"""Each unit's name, and then its other spellings."""
_UNITS = {spelling: unit.split()[0] for unit in _SPELLINGS.split(",") for spelling in unit.split()}
_RATES = {"mph": "mile hour", "kph": "kilometer hour", "kmh": "kilometer hour"}
_JOINING_WORDS = ("and", "or", "per")


def _words(text: str) -> set[str]:
    """The text's words, with each known unit under its name."""
    written = re.findall(r"[^\W\d_]+", text.casefold().replace(".", ""))
    words = [word for each in written for word in _RATES.get(each, each).split() if word not in _JOINING_WORDS]
    return {_UNITS.get(word) or _UNITS.get(word.removesuffix("s"), word) for word in words}


def _may_be_same(one: str, other: str) -> bool:
    """A known unit matches only itself. Of two other words, one must be the start of the other."""
    if one in _UNITS or other in _UNITS:
        return one == other
    return one.startswith(other) or other.startswith(one)


def units_differ(one_text: str, other_text: str) -> bool:
    """Whether the text with fewer words has one that the other lacks. A text without words differs from none."""
    fewer, more = sorted((_words(one_text), _words(other_text)), key=len)
    return not all(any(_may_be_same(word, other) for other in more) for word in fewer)
