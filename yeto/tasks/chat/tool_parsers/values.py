"""A call's values in the types of its tool's parameters, where the form writes every value as bare text."""

from collections.abc import Mapping
from typing import Any

from yeto.tasks.chat.messages import parse_cell
from yeto.tasks.chat.tool_parsers.forms import Call


def _typed(text: str, parameter: Mapping[str, Any]) -> Any:
    kinds = {choice.get("type") for choice in parameter.get("anyOf", [parameter])}
    if "null" in kinds and text.strip() in ("null", "None"):
        return None
    parsed = None if "string" in kinds else parse_cell(text)
    return parsed if isinstance(parsed, bool | int | float | list | dict) else text


def typed_arguments(call: Call, schema: Mapping[str, Any]) -> dict[str, Any]:
    """A value that does not fit stays text, and the tool's own check then tells the model why."""
    if not call.is_text:
        return call.arguments
    parameters = schema.get("function", {}).get("parameters", {}).get("properties", {})
    return {key: _typed(text, parameters.get(key, {})) for key, text in call.arguments.items()}
