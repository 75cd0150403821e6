"""The kinds of form that a call can have. The markers of each come from the template."""

import ast
import contextlib
import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

NAME = r"[\w.-]+"
_DECODER = json.JSONDecoder(strict=False)


class Call(NamedTuple):
    name: str | None
    """None if the call is malformed."""
    arguments: dict[str, Any]
    is_text: bool = False
    """Whether the values are as they were written, and still need their parameters' types."""


MALFORMED = Call(None, {})


class CallForm(Protocol):
    @property
    def opening(self) -> str:
        """What stands before each call. It may be empty."""

    def parse(self, text: str) -> list[Call]:
        """The calls in a turn of the model's, in order."""


def loosely(marker: str) -> str:
    """A pattern that takes any white space where the marker has some. At its end it takes only a line break."""
    pattern = r"\s*".join(map(re.escape, marker.split()))
    return pattern + (r"\n?" if marker.endswith("\n") else " ?" if marker.endswith(" ") else "")


def _after_each(opening: str, text: str) -> list[str]:
    """What follows each opening, up to the next. Without an opening, the turn is one call or none."""
    return re.split(loosely(opening.strip()), text)[1:] if opening.strip() else [text]


def before_calls(form: CallForm, text: str) -> str:
    """What a turn that has calls says besides."""
    return re.split(loosely(form.opening.strip()), text, maxsplit=1)[0] if form.opening.strip() else ""


def _json_at_start(text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return _DECODER.raw_decode(text.strip())[0]
    return None


@dataclass(frozen=True)
class JsonForm:
    """`{"name": ..., "arguments": {...}}`, or a list of those."""

    opening: str
    name_key: str = "name"
    arguments_key: str = "arguments"

    def _call(self, written: Any) -> Call:
        if not isinstance(written, dict) or not isinstance(written.get(self.name_key), str):
            return MALFORMED
        arguments = written.get(self.arguments_key, {})
        arguments = _json_at_start(arguments) if isinstance(arguments, str) else arguments
        return Call(written[self.name_key], arguments) if isinstance(arguments, dict) else MALFORMED

    def parse(self, text: str) -> list[Call]:
        calls: list[Call] = []
        for piece in _after_each(self.opening, text):
            written = _json_at_start(piece)
            calls += map(self._call, written if isinstance(written, list) and written else [written])
        return calls if self.opening.strip() else [call for call in calls if call.name]


@dataclass(frozen=True)
class NamedJsonForm:
    """The name, some markers, and the arguments in JSON."""

    opening: str

    def parse(self, text: str) -> list[Call]:
        calls = []
        for piece in _after_each(self.opening, text):
            match = re.match(rf"\s*({NAME})[^{{]*(\{{.*)", piece, re.DOTALL)
            arguments = _json_at_start(match[2]) if match else None
            calls.append(Call(match[1], arguments) if match and isinstance(arguments, dict) else MALFORMED)
        return calls


@dataclass(frozen=True)
class BareKeysForm:
    """Gemma 4's `name{key:value}`: JSON whose keys have no quotes, and whose texts stand between two of a token."""

    opening: str
    quote: str

    def _as_json(self, text: str) -> str:
        pieces = text.split(self.quote)
        pieces[::2] = [re.sub(r"([{,])\s*([^{}\[\],:]+?)\s*:", r'\1"\2":', piece) for piece in pieces[::2]]
        pieces[1::2] = map(json.dumps, pieces[1::2])
        return "".join(pieces)

    def parse(self, text: str) -> list[Call]:
        named = NamedJsonForm("")
        return [call for piece in _after_each(self.opening, text) for call in named.parse(self._as_json(piece))]


@dataclass(frozen=True)
class TaggedForm:
    """The name, and each key and its bare value between markers."""

    opening: str
    before_first_key: str
    before_value: str
    before_next_key: str
    closing: str
    """After the last value."""
    before_other_value: str = ""
    """Some templates mark a value that is no text otherwise."""
    after_other_value: tuple[str, ...] = ()

    def _call(self, piece: str) -> Call:
        name = re.match(rf"\s*({NAME})", piece)
        if not name:
            return MALFORMED
        first_key = re.compile(rf"\s*{loosely(self.before_first_key)}").match(piece, name.end())
        if not first_key:
            return Call(name[1], {}) if self.before_value.strip() not in piece else MALFORMED
        before_value = "|".join(map(loosely, filter(None, (self.before_value, self.before_other_value))))
        next_keys = "|".join(map(loosely, (self.before_next_key, *self.after_other_value[:1])))
        closings = "|".join(map(loosely, (self.closing, *self.after_other_value[1:])))
        # A value ends only where another key or the call's end follows.
        argument = re.compile(
            rf"({NAME})\s*(?:{before_value})(.*?)\n?(?:(?P<more>{next_keys})(?={NAME}\s*(?:{before_value}))|{closings})",
            re.DOTALL,
        )
        arguments = {}
        position = first_key.end()
        while match := argument.match(piece, position):
            arguments[match[1]] = match[2]
            if match["more"] is None:
                return Call(name[1], arguments, is_text=True)
            position = match.end()
        return MALFORMED

    def parse(self, text: str) -> list[Call]:
        return list(map(self._call, _after_each(self.opening, text)))


@dataclass(frozen=True)
class PythonForm:
    """`name(key="value")`, one after another or in a list. Nothing is evaluated but literals."""

    opening: str
    closing: str

    def _call(self, node: ast.expr) -> Call:
        if not isinstance(node, ast.Call) or node.args:
            return MALFORMED
        values = {str(word.arg): _literal(word.value) for word in node.keywords}
        return Call(ast.unparse(node.func), values)

    def parse(self, text: str) -> list[Call]:
        calls = []
        for piece in _after_each(self.opening, text):
            source = piece.partition(self.closing)[0] if self.closing else piece
            try:
                statements = [line.value for line in ast.parse(source.strip()).body if isinstance(line, ast.Expr)]
                nodes = [node for value in statements for node in getattr(value, "elts", [value])]
                calls += [self._call(node) for node in nodes] or [MALFORMED]
            except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
                calls.append(MALFORMED)
        return calls if self.opening.strip() else [call for call in calls if call.name]


def _literal(node: ast.expr) -> Any:
    if isinstance(node, ast.Name) and node.id in ("true", "false", "null"):
        return json.loads(node.id)
    return ast.literal_eval(node)


_QWEN = TaggedForm("<function=", "> <parameter=", ">\n", "</parameter> <parameter=", "</parameter> </function>")
_GLM = TaggedForm("", "<arg_key>", "</arg_key> <arg_value>", "</arg_value> <arg_key>", "</arg_value>")


@dataclass(frozen=True)
class HermesForm:
    """JSON in `<tool_call>`, which yeto asks for if a template writes no calls. Qwen's and GLM's tags count too."""

    opening: str = "<tool_call>"

    def parse(self, text: str) -> list[Call]:
        calls = []
        for piece in text.split(self.opening)[1:]:
            if piece.lstrip().startswith("<function="):
                calls += _QWEN.parse(piece)
            elif "<arg_key>" in piece and not piece.lstrip().startswith("{"):
                calls += _GLM.parse(piece)
            else:
                calls += JsonForm("").parse(piece) or [MALFORMED]
        return calls
