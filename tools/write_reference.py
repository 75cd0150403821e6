"""Writes the tables of keys and cards into the docs, from the models' own docstrings. A test holds them current."""

import json
import re

from pydantic import BaseModel

from tools.runs import ROOT
from yeto.config.engine import EngineConfig
from yeto.config.files.reference import descriptions
from yeto.config.inventory_file import CardEntry, CardShare, InventoryFile, NodeEntry
from yeto.config.job import VERL_NAMES, Job, LoraConfig
from yeto.config.store_address import StoreAddress
from yeto.hardware.catalog import Catalog
from yeto.hardware.versions import ASCEND_STACKS


def _rows(model: type[BaseModel], prefix: str = "") -> list[str]:
    rows = []
    for name, field in model.model_fields.items():
        section = LoraConfig if name == "lora" else type(field.default)  # that one is absent by default
        if issubclass(section, BaseModel):
            rows += _rows(section, f"{name}.")
            continue
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        shown = (
            "required" if field.is_required() else "" if default in (None, (), [], {}) else f"`{json.dumps(default)}`"
        )
        rows.append(f"| `{prefix}{name}` | {shown.replace(chr(34), '')} | {descriptions(model)[name]} |")
    return rows


def _table(name: str) -> str:
    if name == "cards":
        catalog = Catalog()
        rows = [f"| `{family}` | {', '.join(catalog.names(family))} |" for family in ("npu", "ppu", "cuda")]
        return "\n".join(["| Family | Cards |", "|---|---|", *rows])
    if name == "verl":
        return "\n".join(
            ["| verl | yeto |", "|---|---|", *(f"| `{theirs}` | `{ours}` |" for theirs, ours in VERL_NAMES.items())]
        )
    if name == "ascend":
        rows = [
            f"| {own} | {own} | {each.get('torch-npu', 'not known')} | {each['CANN']} |"
            for own, each in ASCEND_STACKS.items()
        ]
        return "\n".join(["| vllm-ascend | vLLM | torch and torch_npu | CANN |", "|---|---|---|---|", *rows])
    models = {
        "engine": EngineConfig,
        "job": Job,
        "inventory": InventoryFile,
        "node": NodeEntry,
        "split": CardShare,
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
