"""Describes what a program can rely on: commands, flags, config keys, stored fields, JSON fields and Python names.

`python -m tools.interfaces FILE` writes the description of this checkout. One is kept in `tests/released/` for each
release, and `tests/released/test_interfaces.py` checks that today's code still offers all of it.
"""

import importlib
import inspect
import json
import pkgutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pydantic
import typer

import yeto
from tests.support.cli import run_yeto
from tools import stored_run
from yeto.cli.main import app
from yeto.config.inventory_file import InventoryFile
from yeto.config.job import Job
from yeto.exchange.records import Record

OTHER_PUBLIC_NAMES = (
    "yeto.errors:BadInput",
    "yeto.modeling.calibration:calibrate",
    "yeto.modeling.evaluation:evaluate",
    "yeto.exchange.releases.requantizer:Requantizer",
)


def command_options(command: Any = None, name: str = "yeto") -> dict[str, list[str]]:
    """Each command's flags, and its positional arguments by their number."""
    command = command or typer.main.get_command(app)
    flags = []
    positional_count = 0
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            positional_count += 1
            flags.append(f"argument {positional_count}")
        else:
            flags.extend([*parameter.opts, *parameter.secondary_opts])
    options = {name: flags}
    for subcommand_name, subcommand in getattr(command, "commands", {}).items():
        options.update(command_options(subcommand, f"{name} {subcommand_name}"))
    return options


def _schema_paths(schema: dict[str, Any], definitions: dict[str, Any], path: str) -> Iterator[str]:
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    for key, inner in schema.get("properties", {}).items():
        yield f"{path}.{key}"
        yield from _schema_paths(inner, definitions, f"{path}.{key}")
    for choice in schema.get("enum", [schema["const"]] if "const" in schema else []):
        yield f"{path}={choice}"
    nested = [*schema.get("anyOf", []), *schema.get("oneOf", []), *schema.get("allOf", [])]
    nested += [schema.get("items"), schema.get("additionalProperties")]
    for inner in nested:
        if isinstance(inner, dict):
            yield from _schema_paths(inner, definitions, path)


def model_fields(model: type[pydantic.BaseModel]) -> list[str]:
    """The dotted path of each key, and `path=value` for each value that a key chooses from."""
    schema = model.model_json_schema()
    return sorted({path.removeprefix(".") for path in _schema_paths(schema, schema.get("$defs", {}), "")})


def config_keys() -> dict[str, list[str]]:
    return {"job": model_fields(Job), "inventory": model_fields(InventoryFile)}


def _json_paths(value: Any, path: str) -> Iterator[str]:
    if isinstance(value, list):
        for element in value:
            yield from _json_paths(element, path)
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path}.{key}"
            yield from _json_paths(inner, f"{path}.{key}")


def json_fields(document: Any) -> list[str]:
    return sorted({path.removeprefix(".") for path in _json_paths(document, "")})


JSON_COMMANDS = (
    "rl status released --node-inventory nodes.yaml",
    "rl status no-such-run --node-inventory nodes.yaml",
    "rl list --node-inventory nodes.yaml",
    "rl metrics released --node-inventory nodes.yaml",
    "rl metrics released --validation --node-inventory nodes.yaml",
    "rl samples released --step 4 --node-inventory nodes.yaml",
    "rl logs released --node-inventory nodes.yaml",
    "rl audit released --node-inventory nodes.yaml",
    "rl export released exported --node-inventory nodes.yaml",
    "rl report released --node-inventory nodes.yaml",
    "rl prune released --node-inventory nodes.yaml",
    "rl stop released --node-inventory nodes.yaml",
    "rl plan --node-inventory nodes.yaml",
    "rl launch --dry-run --node-inventory nodes.yaml",
    "nodes check --node-inventory nodes.yaml",
    "store check file://store",
    "quant requant model converted",
    "quant compare converted converted",
)
"""They run in a copy of the stored run's folder, in this order."""


def printed_fields(command: str, site: Path) -> list[str]:
    """The fields of the document that `yeto COMMAND --json` prints."""
    finished = run_yeto(*command.split(), "--json", cwd=site)
    if not finished.stdout:
        raise RuntimeError(f"yeto {command} printed no JSON: {finished.stderr}")
    return json_fields(json.loads(finished.stdout))


def parameters_of(function: Any) -> list[str] | None:
    """As in a `def` line, with `=` after each name that has a default. None if Python cannot tell."""
    if inspect.isclass(function) and issubclass(function, pydantic.BaseModel):
        function.model_rebuild()  # a deferred model has no signature until it is first used
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return None
    parameters = []
    for parameter in signature.parameters.values():
        if parameter.kind == parameter.KEYWORD_ONLY and not any(name.startswith("*") for name in parameters):
            parameters.append("*")
        if parameter.kind == parameter.VAR_POSITIONAL:
            parameters.append(f"*{parameter.name}")
        elif parameter.kind == parameter.VAR_KEYWORD:
            parameters.append(f"**{parameter.name}")
        else:
            parameters.append(parameter.name + ("" if parameter.default is parameter.empty else "="))
    return parameters


def python_names() -> dict[str, list[str] | None]:
    """Each name that the user docs show, as `module:name`, with its parameters."""
    exported = [
        f"{module}:{name}"
        for module in ("yeto.api", "yeto.quant.api")
        for name in importlib.import_module(module).__all__
    ]
    return {name: parameters_of(pkgutil.resolve_name(name)) for name in [*exported, *OTHER_PUBLIC_NAMES]}


def stored_fields() -> dict[str, list[str]]:
    """The fields of each kind of stored record, by the name of its class."""
    package = Path(yeto.__file__).parent
    # A subclass exists only once its module is imported. Other modules may need a card's libraries.
    for file in sorted(package.rglob("*.py")):
        if "(Record):" in file.read_text():
            importlib.import_module(".".join(file.relative_to(package.parent).with_suffix("").parts))
    return {record.__name__: model_fields(record) for record in Record.__subclasses__()}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        site = stored_run.unpack(Path(folder))
        printed = {command: printed_fields(command, site) for command in JSON_COMMANDS}
    sections = {
        "commands": command_options(),
        "config": config_keys(),
        "stored": stored_fields(),
        "json": printed,
        "python": python_names(),
    }
    # One entry to a line keeps the file short enough to read and to compare.
    blocks = []
    for title, entries in sections.items():
        lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
        blocks.append(f' "{title}": {{\n' + ",\n".join(lines) + "\n }")
    Path(sys.argv[1]).write_text("{\n" + ",\n".join(blocks) + "\n}\n")


if __name__ == "__main__":
    main()
