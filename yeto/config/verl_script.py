"""The `key=value` overrides in a verl or siiRL launch script. The script is read, and never run."""

import ast
import contextlib
import operator
import re
import shlex
from collections.abc import Callable
from typing import NamedTuple

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_OVERRIDE = re.compile(r"\+{0,2}([A-Za-z_]\w*(?:\.\w+)+)=(.*)", re.DOTALL)
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)(?::?[-=]([^{}]*))?\}")
_ARITHMETIC = re.compile(r"\$\(\((.{0,200}?)\)\)(?!\))")
_ARRAY_OPENING = re.compile(r"^\s*\w+\+?=\(")
_LONGEST_VALUE = 4096
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
}


class Override(NamedTuple):
    key: str
    value: str
    """It still has a `$` or a backquote where only running the script would tell."""
    line: int


def _calculate(node: ast.expr, variables: dict[str, str]) -> int:
    match node:
        case ast.Constant(value=int() as number):
            return number
        case ast.Name(id=name):
            return int(variables[name])
        case ast.BinOp(left=left, op=operation, right=right):
            return _OPERATORS[type(operation)](_calculate(left, variables), _calculate(right, variables))
    raise ValueError


def _expand(text: str, variables: dict[str, str]) -> str:
    def value_of(use: re.Match[str]) -> str:
        default = use[0] if use[3] is None else _VARIABLE.sub(value_of, use[3])
        return variables.get(use[1] or use[2], default)

    def result_of(sum_: re.Match[str]) -> str:
        with contextlib.suppress(SyntaxError, ValueError, KeyError, ZeroDivisionError, RecursionError):
            return str(_calculate(ast.parse(sum_[1], mode="eval").body, variables))
        return sum_[0]

    for _ in range(2):  # a default may hold another variable in braces
        text = _VARIABLE.sub(value_of, text) if len(text) <= _LONGEST_VALUE else "$(too long)"
    return _ARITHMETIC.sub(result_of, text) if len(text) <= _LONGEST_VALUE else "$(too long)"


def _words(line: str) -> list[str]:
    line = _ARITHMETIC.sub(lambda sum_: "".join(sum_[0].split()), line[: 16 * _LONGEST_VALUE])
    line = _ARRAY_OPENING.sub("", line.rstrip().removesuffix("\\"))
    try:
        words = shlex.split(line, comments=True)
    except ValueError:  # a quotation that runs over several lines
        words = line.replace('"', " ").split()
    if words and words[-1].count(")") > words[-1].count("("):  # the end of an array
        words[-1] = words[-1].removesuffix(")")
    return words


def read_overrides(script: str) -> list[Override]:
    """In their order. Of a variable that is set in several branches, the last value before its use counts."""
    variables = {"HOME": "~"}
    overrides = []
    for number, line in enumerate(script.splitlines(), 1):
        words = _words(line)
        first = words[1:2] if words[:1] in (["export"], ["local"], ["readonly"]) else words[:1]
        assignment = _ASSIGNMENT.fullmatch(first[0].removesuffix(";")) if first else None
        if assignment:
            variables[assignment[1]] = _expand(assignment[2], variables)
            words = [*assignment[2].split(), *words[1:]]  # a variable may hold overrides
        for override in filter(None, map(_OVERRIDE.fullmatch, words)):
            overrides.append(Override(override[1], _expand(override[2], variables), number))
    return overrides
