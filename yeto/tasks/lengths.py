"""Which prompts are too long, by the model's own template and tokenizer, without transformers."""

import json
import time
from pathlib import Path
from typing import Any

import jinja2
import jinja2.sandbox
import tokenizers

from yeto.errors import BadInput
from yeto.quant.checkpoint import read_json_object
from yeto.tasks.messages import Message, for_template
from yeto.tasks.special_tokens import special_pattern
from yeto.tasks.tool_parsers.learning import PROBE_TOOLS, PROBES, learn_form

_SLACK = 8
"""For a template that writes a little more around some contents than around others."""


def chat_template(folder: Path) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return (folder / "chat_template.jinja").read_text(encoding="utf-8", errors="replace")
    for name in ("tokenizer_config.json", "chat_template.json"):
        template = read_json_object(folder / name).get("chat_template") if (folder / name).exists() else None
        if isinstance(template, list):
            template = next((named.get("template") for named in template if named.get("name") == "default"), None)
        if template:
            return str(template)
    return None


class TemplateRefuses(BadInput):
    """The template calls `raise_exception` on these messages."""


def _refuse(message: str) -> None:
    raise TemplateRefuses(message)


class TokenCounter:
    """Raises ValueError if it can't be made. The samplers then measure the prompts alone."""

    def __init__(self, folder: Path, options: dict[str, Any], limit: int, *, in_parts: bool = False) -> None:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime}
        environment.filters["tojson"] = lambda value, **how: json.dumps(value, **{"ensure_ascii": False, **how})
        try:
            self._template = environment.from_string(chat_template(folder) or "")
            self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # tokenizers raises nothing more specific
            raise ValueError(str(error)) from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        settings = folder / "tokenizer_config.json"
        named = (
            {k: v for k, v in read_json_object(settings).items() if k.endswith("_token")} if settings.exists() else {}
        )
        self._variables = {
            name: token.get("content") if isinstance(token, dict) else token for name, token in named.items()
        }
        self._variables |= {"add_generation_prompt": True, **options}
        self._special = special_pattern(folder)
        self._limit = limit
        self._in_parts = in_parts
        self._frames: dict[tuple[str, ...], int] = {}

    def render(self, messages: list[Message], **variables: Any) -> str | None:
        """None where the template needs something that only transformers has."""
        messages = [for_template(message) for message in messages]
        if self._in_parts:
            messages = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]
        try:
            return self._template.render(self._variables | variables | {"messages": messages})
        except (jinja2.TemplateError, TypeError):
            return None

    def require_readable_calls(self) -> None:
        """Refuse a template that takes tools, and writes their calls in a form that no sampler would understand."""

        def rendered(messages: list[Message], tools: Any = PROBE_TOOLS) -> str | None:
            try:
                return self.render(messages, tools=tools, add_generation_prompt=False)
            except TemplateRefuses:
                return None

        if rendered(PROBES["plain"]) != rendered(PROBES["plain"], None):
            learn_form({name: rendered(chat) for name, chat in PROBES.items()})

    def special_token_in(self, messages: list[Message]) -> str | None:
        """One that a message spells out, and that the model would take for a real one."""
        found = (self._special.search(message["content"]) for message in messages)
        return next((match[0] for match in found if match), None)

    def count(self, messages: list[Message]) -> int:
        """The prompt's tokens, or 0 if it cannot be rendered."""
        return len(self._tokenizer.encode(self.render(messages) or "", add_special_tokens=False))

    def is_too_long(self, messages: list[Message]) -> bool:
        """No token is shorter than a byte, so most prompts need no tokenizing."""
        if any("tool_calls" in message or message["role"] == "tool" for message in messages):
            return self.count(messages) > self._limit
        roles = tuple([message["role"] for message in messages])
        content_bytes = sum([len(message["content"].encode()) for message in messages])
        if roles not in self._frames:
            self._frames[roles] = self.count([{"role": role, "content": "a"} for role in roles]) + _SLACK
        return content_bytes + self._frames[roles] > self._limit and self.count(messages) > self._limit
