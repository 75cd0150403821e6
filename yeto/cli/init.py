"""`yeto init`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from yeto.cli.output import show
from yeto.errors import BadInput

_SCHEMAS = {"local.yaml": "inventory", "job.yaml": "job"}


def init(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path(),
    from_verl: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Make job.yaml of this verl or siiRL script, which is not run.")
    ] = None,
) -> None:
    """Write the quick start's files, with JSON Schemas that give editors completion.

    Example: yeto init first-run
    """
    from yeto.config.files.reference import json_schemas

    if from_verl:
        from yeto.config.verl.report import convert_script

        job, advice = convert_script(from_verl)
        files = {"job.yaml": job}
    else:
        quick_start = Path(__file__).with_name("quickstart").iterdir()
        files = {path.name: path.read_text(encoding="utf-8").replace("inventories/", "") for path in quick_start}
        advice = f"Run it: yeto rl launch --node-inventory {folder / 'local.yaml'}"
    for name in files.keys() & _SCHEMAS.keys():
        files[name] = f"# yaml-language-server: $schema={_SCHEMAS[name]}.schema.json\n{files[name]}"
    for name, text in files.items():
        path = folder / name
        if path.exists() and path.read_bytes() != text.encode():
            raise BadInput(f"{path}: exists, and would be lost. Name another folder.")
    files |= {f"{name}.schema.json": json.dumps(schema, indent=2) + "\n" for name, schema in json_schemas().items()}
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    show(f"Wrote {', '.join(sorted(files))}.\n{advice}")
