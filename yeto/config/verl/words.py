"""Bash's expansion of words: quotes, variables, arithmetic and splitting. Nothing is run.

The parser gives a script's commands, but divides words such as `$A/$B.txt` otherwise than bash. So they are read here.
"""

import ast
import fnmatch
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

_DOUBT = re.compile("([\x01\x02])([^\x03]*)\x03")
"""Stands in a value for a variable that is not set, or for what only running the script would tell."""
_NAME = re.compile(r"[A-Za-z_]\w*|[0-9@*#?$!]")
_PARAMETER = re.compile(r"(?s)(#?)([A-Za-z_]\w*|[0-9]+|[@*#])(?:\[([^\]]*)\])?(:?[-=+?]|##?|%%?|//?|\^\^|,,)?(.*)")
_CLOSERS = {"(": ")", "{": "}"}
LONGEST_VALUE = 65_536
_LONGEST_TRIMMED = 1024
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda left, right: abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1),
    ast.Mod: lambda left, right: abs(left) % abs(right) * (1 if left >= 0 else -1),
    ast.Pow: lambda left, right: left ** min(right, 64),
    ast.LShift: lambda left, right: left << min(right, 64),
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def unset(name: str) -> str:
    return f"\x01${name}\x03"


def unknown(source: str) -> str:
    return f"\x02{shown(source)}\x03"


def shown(text: str) -> str:
    """With each doubt as the script wrote it."""
    return _DOUBT.sub(r"\2", text)


def has_doubt(text: str) -> bool:
    return bool(_DOUBT.search(text))


def known(text: str) -> str | None:
    """As bash has it, where a variable that is not set is empty. None if only running the script would tell."""
    return None if "\x02" in text else _DOUBT.sub("", text)


@dataclass(frozen=True)
class Word:
    text: str
    line: int
    """Where it was written. An array's element keeps its own."""


def _end_of_group(source: str, opening: int) -> int:
    """The place of the bracket that closes the one at `opening`."""
    depth = 0
    for token in re.compile(r"""(?s)\\.|'[^'"\n]*'|[(){}]""").finditer(source, opening):
        depth += (token[0] == source[opening]) - (token[0] == _CLOSERS[source[opening]])
        if not depth:
            return token.start()
    return len(source)


class _Fields:
    """Collects the words that a piece of source expands to."""

    def __init__(self, line: int) -> None:
        self.line = line
        self.words: list[Word] = []
        self._text = ""
        self._first_line = line
        self.is_quoted = False

    def add(self, text: str, line: int | None = None) -> None:
        if not self._text:
            self._first_line = line or self.line
        self._text += text
        if len(self._text) > LONGEST_VALUE:
            self._text = unknown("(too long)")

    def add_split(self, text: str) -> None:
        for piece in re.findall(r"[\x01\x02][^\x03]*\x03|\s+|[^\s\x01\x02]+", text):
            if piece.isspace():
                self.end_word()
            else:
                self.add(piece)

    def end_word(self) -> None:
        if (self.is_quoted or known(self._text) != "") and len(self.words) < LONGEST_VALUE:
            self.words.append(Word(self._text, self._first_line))
        self._text = ""
        self.is_quoted = False


class Expander:
    """`substitute` gives the output of the commands in `$(...)`."""

    def __init__(self, variables: dict[str, list[Word]], substitute: Callable[[str], str]) -> None:
        self.variables = variables
        self._substitute = substitute

    def words(self, source: str, line: int) -> list[Word]:
        """Expand and split the words of a command or an array."""
        fields = _Fields(line)
        self._expand(source, fields, splits=True)
        fields.end_word()
        return fields.words

    def text(self, source: str) -> str:
        """Expand an assignment's value or a test's operand, which is not split."""
        fields = _Fields(0)
        fields.is_quoted = True
        self._expand(source, fields, splits=False)
        fields.end_word()
        return " ".join(word.text for word in fields.words)

    def _expand(self, source: str, fields: _Fields, *, splits: bool) -> None:
        place = 0
        in_quotes = False
        while place < len(source):
            start = place
            character = source[place]
            place += 1
            if character == "\\":
                following = source[place : place + 1]
                place += 1
                if following != "\n":
                    fields.add(character + following if in_quotes and following not in '$`"\\' else following)
            elif character == '"':
                in_quotes = not in_quotes
                fields.is_quoted = True
            elif character == "'" and not in_quotes:
                place = source.find("'", place) + 1 or len(source)
                fields.add(source[start + 1 : place - 1])
                fields.is_quoted = True
            elif character in "$`":
                place = self._add_expansion(source, start, fields, splits=splits and not in_quotes)
            elif splits and not in_quotes and character.isspace():
                fields.end_word()
            elif splits and not in_quotes and character == "#" and not source[start - 1 : start].strip():
                place = source.find("\n", place) if "\n" in source[place:] else len(source)
            else:
                fields.add(character)
            fields.line += source.count("\n", start, place)

    def _add_expansion(self, source: str, start: int, fields: _Fields, *, splits: bool) -> int:
        """Expand what begins at `start`, and return where it ends."""
        following = source[start + 1 : start + 2]
        name = _NAME.match(source, start + 1)
        if source[start] == "`":
            end = source.find("`", start + 1) + 1 or len(source)
            values = [Word(self._substitute(source[start + 1 : end - 1]), 0)]
        elif following in _CLOSERS:
            end = _end_of_group(source, start + 1) + 1
            values = self._group(following, source[start + 2 : end - 1])
        elif name:
            end = name.end()
            values = self._parameter(name[0])
        else:
            end = start + 1
            values = [Word("$", 0)]
        for number, value in enumerate(values):
            if number:
                fields.end_word()
            if splits:
                fields.add_split(value.text)
            else:
                fields.add(value.text, value.line)
        return end

    def _group(self, bracket: str, inside: str) -> list[Word]:
        if bracket == "{":
            return self._parameter(inside)
        if inside.startswith("(") and inside.endswith(")"):
            return [Word(self.arithmetic(inside[1:-1]), 0)]
        return [Word(self._substitute(inside), 0)]

    def _parameter(self, inside: str) -> list[Word]:
        """What `${inside}` gives: one value, or an array's."""
        parts = _PARAMETER.fullmatch(inside)
        if not parts or (parts[5] and not parts[4]):
            return [Word(unknown(f"${{{inside}}}"), 0)]
        counts, name, index, operation, operand = parts.groups()
        values = self._look_up(name, index)
        text = " ".join(value.text for value in values)
        if counts:
            length = len(values) if index in ("@", "*") else len(text)
            return [Word(unknown(f"${{{inside}}}") if known(text) is None else str(length), 0)]
        if operation:
            return self._operated(name, values, operation, operand)
        if index == "@" or name == "@":
            return values
        return [Word(text if values or index == "*" or name == "*" else unset(name), 0)]

    def _look_up(self, name: str, index: str | None) -> list[Word]:
        arguments = self.variables.get("@", [])
        if name == "#":
            return [Word(str(len(arguments)), 0)]
        if name == "0" or name == "BASH_SOURCE":
            return [Word(unknown(f"${name}"), 0)]
        if name.isdecimal():
            return arguments[int(name) - 1 : int(name)]
        if name in ("@", "*"):
            return arguments
        values = self.variables.get(name, [])
        if index in ("@", "*"):
            return values
        place = self.arithmetic(index or "0")
        return [Word(place, 0)] if has_doubt(place) else values[int(place) :][:1]

    def _operated(self, name: str, values: list[Word], operation: str, operand: str) -> list[Word]:
        text = " ".join(value.text for value in values)
        is_missing = not values or (operation.startswith(":") and known(text) == "")
        kind = operation.removeprefix(":")
        if kind == "+":
            if is_missing:
                return []
            # `${A[@]+"${A[@]}"}` is the usual way to write an array that may be empty.
            return self.words(operand, 0) if "[@]" in operand else [Word(self.text(operand), 0)]
        if kind not in ("-", "=", "?"):
            return [Word(_edited(text if values else unset(name), operation, self.text(operand)), 0)]
        if not is_missing:
            return [replace(value, line=0) for value in values]
        default = [Word(unset(name) if kind == "?" else self.text(operand), 0)]
        if kind == "=":
            self.variables[name] = default
        return default

    def arithmetic(self, source: str) -> str:
        expression = self.text(source).strip()
        try:
            return str(self._calculate(ast.parse(" ".join(expression.split()), mode="eval").body))
        except (SyntaxError, ValueError, KeyError, IndexError, ZeroDivisionError, RecursionError, MemoryError):
            return unknown(f"$(({source}))")

    def _calculate(self, node: ast.expr) -> int:
        match node:
            case ast.Constant(value=int() as number):
                result = number
            case ast.Name(id=name):
                result = int(self.variables[name][0].text)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                result = -self._calculate(operand)
            case ast.BinOp(left=left, op=operation, right=right):
                result = _OPERATORS[type(operation)](self._calculate(left), self._calculate(right))
            case ast.Compare(left=left, ops=[comparison], comparators=[right]):
                result = _OPERATORS[type(comparison)](self._calculate(left), self._calculate(right))
            case _:
                raise ValueError(node)
        if abs(result) >= 2**63:
            raise ValueError(result)
        return int(result)


def _edited(text: str, operation: str, operand: str) -> str:
    """Change the case, replace a piece, or take a pattern off one end."""
    old, _, new = operand.partition("/")
    is_plain_replacement = bool(old) and not re.search(r"[*?\[]|^[#%]", old)
    if has_doubt(text + operand) or len(text) > _LONGEST_TRIMMED:
        return unknown(text)
    if operation in ("^^", ",,"):
        return text.upper() if operation == "^^" else text.lower()
    if operation.startswith("/"):
        return text.replace(old, new, -1 if operation == "//" else 1) if is_plain_replacement else unknown(text)
    lengths = range(len(text), -1, -1) if len(operation) == 2 else range(len(text) + 1)
    for length in lengths:
        cut = length if operation.startswith("#") else len(text) - length
        removed, kept = (text[:cut], text[cut:]) if operation.startswith("#") else (text[cut:], text[:cut])
        if fnmatch.fnmatchcase(removed, operand):
            return kept
    return text
