"""Whether two answers in LaTeX are the same.

math-verify reads them, and proves most equalities. But it rounds to six decimals, ignores a number's base, and takes
a word for a product of its letters, so each equality that it finds is checked once more here.
"""

import re
from typing import Any

from yeto.tasks.rewards.units import units_differ

_APPROXIMATE = 2e-5
"""How far the ratio of a decimal to its exact value may be from 1: five significant digits."""
_EXACT = 1e-40
_DIGITS = 60
_TEXT_COMMAND = re.compile(r"\\(?:text(?:bf|it|rm|sf|tt)?|math(?:rm|bf|it|sf|tt)|mbox)\s*\{([^{}]*)\}")
_WORDS = re.compile(r"[^\W\d_]+(?:(?: +|['\u2019]|(?<=\w\w)-(?=\w\w))[^\W\d_]+)*")
_MONOMIAL = re.compile(r"[xyz]{2,3}|[abc]{2}|mn|pq|uv|[^\W\d_]")
"""Letters that are far more often a product of variables than a word."""
_IN_A_BASE = re.compile(r"(-?[0-9][0-9A-Za-z.]*|[A-F][0-9A-F]+)\s*_\s*(?:\{\s*(\w+)\s*\}|([0-9]+))")
_SCIENTIFIC = re.compile(r"(?<![\w.])([0-9]+\.?[0-9]*|\.[0-9]+)[eE]\+?(-?[0-9]+)(?![\w.])")
_MAY_BE_EULERS = re.compile(r"(?<![\w.])[2-9]e[-+][1-9](?![\w.])")


def _plain(latex: str) -> str:
    """Without text commands, spacing commands and a closing full stop."""
    text = re.sub(r"\\[ ,;!]|~", " ", _TEXT_COMMAND.sub(r"\1", latex))
    return " ".join(text.split()).removesuffix(".")


def _is_words(latex: str) -> bool:
    return bool(_WORDS.fullmatch(_plain(latex))) and not _MONOMIAL.fullmatch(latex.replace(" ", ""))


def _words_in(latex: str) -> set[str]:
    is_algebra = re.search(r"[+^]|\\[dt]?frac|\\sqrt", latex)
    runs = [] if is_algebra else re.findall(r"(?<![\\A-Za-z0-9])[A-Za-z]{3,}", latex)
    return {run.casefold() for run in runs if not _MONOMIAL.fullmatch(run)}


def _scrambles_a_word(truth: str, answer: str) -> bool:
    true_words = _words_in(truth)
    given_words = _words_in(answer)
    missing = [sorted(word) for word in true_words - given_words]
    return any(sorted(word) in missing for word in given_words - true_words)


def _text_in(latex: str) -> str:
    """What its text commands hold, such as a unit."""
    return " ".join(_TEXT_COMMAND.findall(latex))


def _numerals(latex: str) -> list[tuple[str, str]]:
    """The digits and the base of each number that is written with one."""
    return [(digits.upper(), braced or bare) for digits, braced, bare in _IN_A_BASE.findall(_plain(latex))]


def _exact(expression: Any) -> Any:
    """With each decimal as the fraction that it spells."""
    from sympy import Float, Rational

    return expression.xreplace({number: Rational(str(number)) for number in expression.atoms(Float)})


def _value(expression: Any) -> Any:
    """As a number of any size. Each variable gets a value that depends on its name alone."""
    from sympy import PrecisionExhausted, Rational, S

    values = {symbol: Rational(sum(str(symbol).encode()) % 89 + 11, 103) for symbol in expression.free_symbols}
    try:
        return _exact(expression).xreplace(values).evalf(_DIGITS, strict=True)
    except PrecisionExhausted:  # its terms cancel
        return S.Zero


def _sizes_agree(truth: Any, answer: Any, scales: tuple[float, ...]) -> bool:
    """False if two numbers in the same place have a ratio that is none of `scales`."""
    from sympy import And, Expr, FiniteSet, Float, MatrixBase, Rational, Union
    from sympy.core.relational import Relational

    def agree(one: Any, other: Any) -> bool:
        return _sizes_agree(one, other, scales)

    if isinstance(truth, MatrixBase) and isinstance(answer, MatrixBase):
        return all(map(agree, truth, answer))
    if isinstance(truth, Relational) and isinstance(answer, Relational):
        other = answer if truth.lhs == answer.lhs else answer.reversed
        return truth.lhs != other.lhs or agree(truth.rhs, other.rhs)
    if isinstance(truth, Relational) or isinstance(answer, Relational):
        return agree(getattr(truth, "rhs", truth), getattr(answer, "rhs", answer))
    if isinstance(truth, And) != isinstance(answer, And):  # a chain of inequalities, against an interval
        return True
    if isinstance(truth, FiniteSet | Union | And) and isinstance(answer, FiniteSet | Union | And):
        return all(any(agree(one, other) for other in answer.args) for one in truth.args)
    if not isinstance(truth, Expr) or not isinstance(answer, Expr):
        is_alike = not isinstance(truth, Expr) and not isinstance(answer, Expr)
        is_one_set = isinstance(truth, FiniteSet) or isinstance(answer, FiniteSet)
        if is_alike and is_one_set:  # a list without brackets, against a tuple or an interval
            listed, other = (truth, answer) if isinstance(truth, FiniteSet) else (answer, truth)
            return all(any(agree(one, part) for part in other.args) for one in listed.args)
        return not is_alike or all(map(agree, truth.args, answer.args))
    if truth.free_symbols != answer.free_symbols:
        return True
    true_value = _value(truth)
    value = _value(answer)
    if not (true_value.is_number and value.is_number and true_value.is_finite and value.is_finite):
        return True
    tolerance = _APPROXIMATE if truth.has(Float) or answer.has(Float) else _EXACT
    gaps = (abs(value * Rational(str(scale)) - true_value) for scale in scales)
    return any(gap <= tolerance * abs(true_value) for gap in gaps)


def _read(latex: str) -> Any:
    """The expression, or None if math-verify cannot read it."""
    from math_verify import parse

    return next((found for found in parse(f"\\boxed{{{latex}}}") if not isinstance(found, str)), None)


def _same_expressions(truth: str, answer: str) -> bool:
    from math_verify import verify

    true_expression = _read(truth)
    expression = _read(answer)
    if true_expression is None or expression is None:
        return False
    # As written, 0.333333 is a third. As fractions, large decimals lose no digit.
    if not verify(true_expression, expression) and not verify(_exact(true_expression), _exact(expression)):
        return False
    is_percentage = any(mark in truth + answer for mark in ("%", "percent"))  # math-verify takes 9% for 9 too
    return _sizes_agree(true_expression, expression, (1, 100, 0.01) if is_percentage else (1,))


def same_answer(truth: str, answer: str) -> bool:
    if _is_words(truth) and _WORDS.fullmatch(_plain(answer)):
        return _plain(truth).replace(" ", "").casefold() == _plain(answer).replace(" ", "").casefold()
    if _plain(truth) == _plain(answer) or "".join(truth.split()) == "".join(answer.split()):
        return bool(truth.strip())
    if _scrambles_a_word(truth, answer) or units_differ(_text_in(truth), _text_in(answer)):
        return False
    true_numerals = _numerals(truth)
    numerals = _numerals(answer)
    if true_numerals and numerals and sorted(true_numerals) != sorted(numerals):
        return False
    with_powers = [_SCIENTIFIC.sub(r"\1\\times10^{\2}", latex) for latex in (truth, answer)]
    if _same_expressions(*with_powers):
        return True
    return bool(_MAY_BE_EULERS.search(f"{truth} {answer}")) and _same_expressions(truth, answer)
