"""Works a template's form of calls out of a few made-up chats, and checks it on another."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from yeto.errors import BadInput, quoted
from yeto.tasks.chat.messages import Message, assistant_calling
from yeto.tasks.chat.tool_parsers.forms import (
    BareKeysForm,
    CallForm,
    HermesForm,
    JsonForm,
    NamedJsonForm,
    PythonForm,
    TaggedForm,
)
from yeto.tasks.chat.tool_parsers.values import typed_arguments

_NAME, _OTHER_NAME = "yeto_first", "yeto_other"
_TEXTS = {"Akey": "Bvalue", "Ckey": "Dvalue"}
_NUMBERS = {"Akey": 71, "Ckey": 93}
_HARD = {"count": 3, "items": [1, 2], "text": " a, b: <c> 5"}
_TYPES = {"count": "integer", "items": "array", "text": "string", **dict.fromkeys(_TEXTS, "string")}
PROBE_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "A tool.",
            "parameters": {
                "type": "object",
                "properties": {key: {"type": _TYPES[key], "description": "A value."} for key in keys},
                "required": list(keys),
            },
        },
    }
    for name, keys in ((_NAME, _TEXTS), (_OTHER_NAME, _HARD))
]
_TURNS: dict[str, list[tuple[str, dict[str, Any]]]] = {
    "texts": [(_NAME, _TEXTS)],
    "numbers": [(_NAME, _NUMBERS)],
    "two": [(_NAME, _TEXTS), (_OTHER_NAME, _HARD)],
    "hard": [(_OTHER_NAME, _HARD)],
}
_USER: Message = {"role": "user", "content": "Q"}
PROBES: dict[str, list[Message]] = {
    "plain": [_USER, {"role": "assistant", "content": "Z"}],
    **{name: [_USER, assistant_calling(calls)] for name, calls in _TURNS.items()},
    **{f"{name} by id": [_USER, assistant_calling(calls, names_in_ids=True)] for name, calls in _TURNS.items()},
}
"""Each is to be rendered with PROBE_TOOLS, and with no generation prompt."""
_MARKER = re.compile(r"<[^<>]*>|\[[A-Z_/]+\]|\w+|\s+|.", re.DOTALL)


def _shared_parts(first: list[str], second: list[str]) -> list[str]:
    pairs = zip(first, second, strict=False)
    return [part for part, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]


def common_start(first: str, second: str) -> str:
    """In whole tags and words."""
    return "".join(_shared_parts(_MARKER.findall(first), _MARKER.findall(second)))


def _common_end(first: str, second: str) -> str:
    return "".join(_shared_parts(_MARKER.findall(first)[::-1], _MARKER.findall(second)[::-1])[::-1])


def _own_part(turn: str, plain: str) -> str:
    """Without what surrounds any turn of the assistant's, and without its reasoning."""
    before, _, after = plain.rpartition("Z")
    own = turn.removeprefix(common_start(turn, before))
    return own.removesuffix(_common_end(own, after)).rpartition("</think>")[2]


def _pieces(turn: str, arguments: Mapping[str, Any]) -> list[str]:
    """The text around the name, the keys and the values."""
    return re.split("|".join([_NAME, *arguments, *map(str, arguments.values())]), turn)


def _candidates(turns: Mapping[str, str]) -> Iterator[CallForm]:
    before, _, after = turns["texts"].partition(_NAME)
    between = turns.get("two", "").partition(_OTHER_NAME)[0].rpartition(_TEXTS["Ckey"])[2]
    # Several calls may share a first marker, and each then begins with the rest.
    openings = [opening for opening in (_common_end(before, between), before) if opening.strip(" \n,[")] or [before]

    in_json = re.search(rf'\[?\s*\{{\s*"(\w+)":\s*"{_NAME}",\s*"(\w+)":', turns["texts"])
    if in_json:
        for opening in (*openings, turns["texts"][: in_json.start()].rpartition(_NAME)[2]):
            yield JsonForm(re.sub(r"\[?\s*\{[^{]*$", "", opening), in_json[1], in_json[2])
    if after.startswith("("):
        yield PythonForm(before.rstrip("["), after.rpartition(")")[2].lstrip("]"))
    yield from map(NamedJsonForm, openings)
    bare_key = re.match(r"\{Akey:(.+?)Bvalue", after)
    if bare_key:
        yield from (BareKeysForm(opening, bare_key[1]) for opening in openings)

    # Some templates write the name twice, and the second one begins the call.
    tagged = _pieces(turns["texts"], _TEXTS)[-6:]
    numbers = _pieces(turns.get("numbers", ""), _NUMBERS)[-6:]
    if len(tagged) == len(numbers) == 6:
        closing = common_start(tagged[5], between) or tagged[5]
        other = (numbers[3], numbers[5].removesuffix(tagged[5].removeprefix(closing)))
        for opening in (*openings, tagged[0]):
            yield TaggedForm(opening, tagged[1], tagged[2], tagged[3], closing, numbers[2], other)


def _reads_back(form: CallForm, turns: Mapping[str, str]) -> bool:
    schemas = {tool["function"]["name"]: tool for tool in PROBE_TOOLS}  # type: ignore[index]
    for name in ("texts", "hard", "two"):
        if _TURNS[name][-1][0] not in turns.get(name, ""):  # some templates take only one call a turn
            continue
        calls = form.parse(turns[name])
        if [(call.name, typed_arguments(call, schemas.get(call.name, {}))) for call in calls] != _TURNS[name]:
            return False
    return True


def learn_form(rendered: Mapping[str, str | None]) -> CallForm:
    """`rendered` has the text of each of PROBES, or None where the template refuses it."""
    plain = rendered["plain"] or ""
    example = None
    for ending in ("", " by id"):  # Kimi's template writes a call's id, in which the model puts the name
        texts = {name: rendered[name + ending] for name in _TURNS}
        turns = {name: _own_part(text, plain) for name, text in texts.items() if text}
        if _NAME not in turns.get("texts", ""):
            continue
        example = turns["texts"]
        for form in (HermesForm(), *_candidates(turns)) if "{" in example else _candidates(turns):
            if _reads_back(form, turns):
                return form
    if example is None:
        return HermesForm()
    raise BadInput(
        f"its chat template writes a tool call as {quoted(example)}, and yeto cannot read that form. "
        "Give the model a chat_template.jinja that writes calls as JSON, or remove the tools."
    )
