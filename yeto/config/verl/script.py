"""The command by which a script starts verl, and its `key=value` overrides."""

import re
from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from typing import Any

import yaml

from yeto.config.verl.shell import Guess, Trace, follow
from yeto.config.verl.words import Word, has_doubt, known, shown

_OVERRIDE = re.compile(r"(?s)\+{0,2}([A-Za-z_][\w@]*(?:\.[\w@-]+)*)=(.*)")
_PROGRAM = re.compile(r"(verl|siirl|recipe)\w*(\.\w+)+")
_NOT_A_LAUNCH = ("echo", "printf", "export", ":")
_MOST_GUESSES = 32


@dataclass(frozen=True)
class Override:
    key: str
    text: str
    """As bash would pass it, with what is in doubt as the script wrote it."""
    line: int
    value: Any = None
    is_known: bool = True


@dataclass
class Script:
    overrides: dict[str, Override] = field(default_factory=dict)
    """Of a key that is given twice, the last."""
    program: str = ""
    config_name: str = ""
    """Hydra's `--config-name`."""
    doubts: list[tuple[int, str]] = field(default_factory=list)
    """By line, what may set more than was read."""
    changes_folder: bool = False


def _typed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _typed(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_typed, value))
    if re.fullmatch(r"[-+]?[0-9]{1,18}", value):
        return int(value)
    if re.fullmatch(r"[-+]?([0-9]{1,18}\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?", value):
        return float(value)
    return {"true": True, "false": False, "null": None}.get(value.lower(), value)


def _hydra_value(text: str) -> Any:
    if text[:1] not in ("[", "{", "'", '"'):
        return _typed(text)
    spaced = re.sub(r"([{,]\s*\w+):", r"\1: ", text) if text.startswith("{") else text
    try:
        return _typed(text if "&" in text else yaml.load(spaced, yaml.BaseLoader))  # YAML would expand aliases
    except (yaml.YAMLError, RecursionError):
        return text


def _overrides(key: str, text: str, line: int, value: Any) -> Iterator[Override]:
    """A mapping stands for an override of each of its keys."""
    if isinstance(value, dict) and value:
        for name, inner in value.items():
            yield from _overrides(f"{key}.{name}", str(inner), line, inner)
    elif has_doubt(text) or "${" in text:  # the second is hydra's reference to another key
        yield Override(key, shown(text), line, is_known=False)
    else:
        yield Override(key, text, line, value)


def _is_launch(words: list[Word]) -> bool:
    keys = (_OVERRIDE.fullmatch(word.text) for word in words)
    return words[0].text not in _NOT_A_LAUNCH and any(key and "." in key[1] for key in keys)


def _script_of(trace: Trace) -> Script:
    launches = list(filter(_is_launch, trace.commands))
    launches.sort(key=lambda words: not any(_PROGRAM.fullmatch(word.text) for word in words))
    script = Script(doubts=[(line, "This line could not be read, and was passed over") for line in trace.unread_lines])
    if not launches:
        return script
    launch, *others = launches
    for words in trace.commands[: trace.commands.index(launch)]:
        script.changes_folder = script.changes_folder or words[0].text == "cd"
        if words[0].text in ("source", ".") and not re.search(r"(set_env\.sh|activate|conda\.sh)$", words[-1].text):
            script.doubts.append((words[0].line, f"{shown(words[-1].text)} was not read, and may set variables"))
    if others:
        script.doubts.append((others[0][0].line, "The script goes on to another launch. This job is its first"))
    for previous, word in zip([launch[0], *launch], launch, strict=False):
        override = _OVERRIDE.fullmatch(word.text)
        if _PROGRAM.fullmatch(word.text):
            script.program = word.text
        elif re.match(r"--config[-_]name=", word.text) or previous.text in ("--config-name", "-cn"):
            script.config_name = shown(word.text.rpartition("=")[2])
        elif override:
            value = None if has_doubt(override[2]) else _hydra_value(override[2])
            script.overrides |= {each.key: each for each in _overrides(override[1], override[2], word.line, value)}
        elif word.text.endswith(".sh"):
            script.doubts.append((word.line, f"{shown(word.text)} was not read, and has settings of its own"))
        elif known(word.text) is None and (script.program or script.overrides) and not word.text.startswith("-"):
            script.doubts.append((word.line, f"Only running the script would tell what {shown(word.text)} adds"))
    return script


def read_script(source: str) -> tuple[Script, list[tuple[Guess, Script]]]:
    """The likely launch, and for each guess that was needed, the launch if it is wrong. Raises TooComplex."""
    turned: Set[Guess] = frozenset()
    trace = follow(source)
    if not _script_of(trace).overrides:  # it may come after a command that must succeed
        guesses = trace.guesses[:_MOST_GUESSES]
        choices = [*({guess} for guess in reversed(guesses)), {guess for guess in guesses if not guess.succeeds}]
        turned = next((choice for choice in choices if _script_of(follow(source, choice)).overrides), turned)
        trace = follow(source, turned)
    script = _script_of(trace)
    open_guesses = [guess for guess in trace.guesses if guess not in turned]
    for guess in open_guesses[_MOST_GUESSES:]:
        script.doubts.append((guess.line, f"The outcome of `{guess.command}` is a guess"))
    return script, [(guess, _script_of(follow(source, {guess, *turned}))) for guess in open_guesses[:_MOST_GUESSES]]
