"""The two files' keys, described by their models' docstrings: for editors and for the docs."""

import ast
import inspect
import itertools
from typing import Any

from pydantic import BaseModel, create_model
from pydantic.json_schema import GenerateJsonSchema

from yeto.config.inventory_file import InventoryFile, NodeEntry
from yeto.config.job import Job
from yeto.config.store_address import StoreAddress


def descriptions(model: type[BaseModel]) -> dict[str, str]:
    found = {}
    for owner in (
        each
        for each in reversed(model.__mro__)
        if each.__module__.startswith("yeto") and "__annotations__" in vars(each)
    ):
        body: Any = ast.parse(inspect.getsource(owner)).body[0]
        for field, text in itertools.pairwise(body.body):
            if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr):
                found[ast.unparse(field.target)] = ast.literal_eval(text.value)
    return found


class _Described(GenerateJsonSchema):
    def model_schema(self, schema: Any) -> dict[str, Any]:
        made = super().model_schema(schema)
        for name, text in descriptions(schema["cls"]).items():
            made["properties"].get(name, {})["description"] = text
        return made

    def tuple_schema(self, schema: Any) -> dict[str, Any]:
        """One value may stand for a list of one."""
        made = super().tuple_schema(schema)
        return {"anyOf": [made, made["items"]]} if "items" in made else made


def json_schemas() -> dict[str, dict[str, Any]]:
    """The inventory's model takes its nodes unchecked, to check each by itself later. An editor needs their keys."""
    fields: dict[str, Any] = {
        "nodes": (list[NodeEntry], []),
        "defaults": (NodeEntry | None, None),
        "store": (str | StoreAddress | None, None),
    }
    inventory = create_model("Inventory", __base__=InventoryFile, __module__="generated", **fields)
    schemas = {
        name: model.model_json_schema(schema_generator=_Described)
        for name, model in (("job", Job), ("inventory", inventory))
    }
    for name in ("NodeEntry", "Engine"):
        schemas["inventory"]["$defs"][name]["properties"]["env"] |= {
            "additionalProperties": {"type": ["string", "number", "boolean"]}
        }
    return schemas
