"""The one loader of users' code: a built-in name, `file.py:name` or `package.module:name`."""

import functools
import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import TypeVar, cast

from yeto.errors import suggestion

T = TypeVar("T")
FOLDER_VARIABLE = "YETO_CODE_FOLDER"


def enter_code_folder() -> None:
    """Only once Python has started: `-m` would let the files there shadow yeto's own imports."""
    if os.environ.get(FOLDER_VARIABLE):
        os.chdir(os.environ[FOLDER_VARIABLE])


def is_module_name(text: str) -> bool:
    """Whether the part of a reference before its colon names an installed module, and not a file."""
    return re.fullmatch(r"[A-Za-z_]\w*(\.\w+)*", text) is not None and not text.endswith(".py")


def file_of(reference: str) -> Path | None:
    """The file that a reference names. A built-in and an installed module have none."""
    place, colon, _ = reference.rpartition(":")
    if not colon or (is_module_name(place) and not Path(place).is_file()):
        return None
    return Path(place)


def _module_name(file: Path) -> str:
    """The file's own name, by which a spawned process imports it too, unless that would mean another module."""
    name = file.stem
    if name in sys.modules:
        is_its_own = getattr(sys.modules[name], "__file__", None) == str(file)
    else:
        is_its_own = name.isidentifier() and file.suffix == ".py" and name not in sys.stdlib_module_names
    return name if is_its_own else f"yeto_user_{len(sys.modules)}"


@functools.cache
def _import_file(file: Path) -> ModuleType:
    sys.path.insert(0, str(file.parent))
    loader = SourceFileLoader(_module_name(file), str(file))
    if loader.name in sys.modules:  # a neighbour has imported it
        return sys.modules[loader.name]
    module = importlib.util.module_from_spec(ModuleSpec(loader.name, loader))
    module.__file__ = str(file)
    sys.modules[loader.name] = module
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[loader.name]
        raise
    return module


def load_object(reference: str, built_ins: Mapping[str, T]) -> T:
    """Load the function or class that `reference` names. Raises LookupError if there is none.

    A file imports its neighbours by their plain names, and Python keeps one module of each name. So one process must
    load files from one folder only.
    """
    place, colon, name = reference.rpartition(":")
    if not colon:
        if name.lower() not in built_ins:
            raise LookupError(f"{name!r} is not built in. {suggestion(name, built_ins)}")
        return built_ins[name.lower()]

    file = file_of(reference)
    module = _import_file(file) if file else importlib.import_module(place)
    loaded = getattr(module, name, None)
    if not callable(loaded):
        kind, is_of_kind = ("class", inspect.isclass) if name[:1].isupper() else ("function", inspect.isfunction)
        functions = [key for key, value in vars(module).items() if is_of_kind(value)]
        hint = suggestion(name, functions) if functions else "Define it."
        raise LookupError(f"{Path(place).name} has no {kind} {name!r}. {hint}")
    return cast(T, loaded)
