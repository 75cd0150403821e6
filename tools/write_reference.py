"""Writes the tables of keys and cards into the docs, from the models' own docstrings. A test holds them current."""

import ast
import inspect
import itertools
import json
import re

from pydantic import BaseModel

from tools.runs import ROOT
from yeto.config.inventory_file import CardEntry, InventoryFile, NodeEntry, Share
from yeto.config.job import Job
from yeto.config.store_address import StoreAddress
from yeto.hardware.catalog import Catalog


def _descriptions(model: type[BaseModel]) -> dict[str, str]:
    found = {}
    for owner in (each for each in reversed(model.__mro__) if each.__module__.startswith("yeto")):
        for field, text in itertools.pairwise(ast.parse(inspect.getsource(owner)).body[0].body):
            if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr):
                found[field.target.id] = text.value.value
    return found


def _rows(model: type[BaseModel], prefix: str = "") -> list[str]:
    rows = []
    for name, field in model.model_fields.items():
        if isinstance(field.default, BaseModel):
            rows += _rows(type(field.default), f"{name}.")
            continue
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        shown = (
            "required" if field.is_required() else "" if default in (None, (), [], {}) else f"`{json.dumps(default)}`"
        )
        rows.append(f"| `{prefix}{name}` | {shown.replace(chr(34), '')} | {_descriptions(model)[name]} |")
    return rows


def _table(name: str) -> str:
    if name == "cards":
        catalog = Catalog()
        rows = [f"| `{family}` | {', '.join(catalog.names(family))} |" for family in ("npu", "ppu", "cuda")]
        return "\n".join(["| Family | Cards |", "|---|---|", *rows])
    models = {
        "job": Job,
        "inventory": InventoryFile,
        "node": NodeEntry,
        "split": Share,
        "card": CardEntry,
        "store": StoreAddress,
    }
    return "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *_rows(models[name])])


def with_current_tables(page: str) -> str:
    return re.sub(
        r"<!-- table: (\w+) -->\n(\|.*\n)*", lambda found: f"<!-- table: {found[1]} -->\n{_table(found[1])}\n", page
    )


if __name__ == "__main__":
    for path in ROOT.glob("docs/*.md"):
        path.write_text(with_current_tables(path.read_text()))
