"""`yeto init`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from yeto.cli.output import show
from yeto.errors import BadInput

_SCHEMAS = {"local.yaml": "inventory", "job.yaml": "job"}


def init(folder: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path()) -> None:
    """Write the quick start's files, with JSON Schemas that give editors completion.

    Example: yeto init first-run
    """
    from yeto.config.reference import json_schemas

    files = {f"{name}.schema.json": json.dumps(schema, indent=2) + "\n" for name, schema in json_schemas().items()}
    for path in Path(__file__).with_name("quickstart").iterdir():
        hint = f"# yaml-language-server: $schema={_SCHEMAS[path.name]}.schema.json\n" if path.name in _SCHEMAS else ""
        files[path.name] = hint + path.read_text(encoding="utf-8").replace("inventories/", "")
    for name, text in files.items():
        path = folder / name
        if path.exists() and not name.endswith(".schema.json") and path.read_bytes() != text.encode():
            raise BadInput(f"{path}: exists, and would be lost. Name another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    show(f"Wrote {', '.join(sorted(files))}.\nRun it: yeto rl launch --node-inventory {folder / 'local.yaml'}")
