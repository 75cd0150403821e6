"""Keeps the Python names of earlier releases working. `table.py` lists them, and this import hook applies the list.

Nothing in yeto uses an old name. mypy cannot see them, so it would report such a use.
"""

import functools
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from yeto.aliases.table import ARGUMENTS, MEMBERS, MODULES, NAMES


def _entries_of(module: ModuleType, table: Mapping[str, Mapping[str, str]]) -> dict[str, Mapping[str, str]]:
    """The table's entries for one module, by the part of their key after the colon."""
    prefix = f"{module.__name__}:"
    return {key.removeprefix(prefix): renames for key, renames in table.items() if key.startswith(prefix)}


def _add_old_names(module: ModuleType, renames: Mapping[str, str]) -> None:
    # A name is looked up when it is asked for, since it may have moved to a module that imports this one.
    def look_up(name: str) -> Any:
        if name not in renames:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        target = renames[name]
        return pkgutil.resolve_name(target if ":" in target else f"{module.__name__}:{target}")

    vars(module)["__getattr__"] = look_up


def _add_old_member(owner: type, old: str, new: str) -> None:
    member = inspect.getattr_static(owner, new, None)
    if inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
        setattr(owner, old, member)
    else:
        setattr(owner, old, property(lambda self: getattr(self, new), lambda self, value: setattr(self, new, value)))


def _taking_old_arguments(function: Callable[..., Any], renames: Mapping[str, str]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **{renames.get(name, name): value for name, value in kwargs.items()})

    vars(call)["renamed_arguments"] = renames
    return call


def _add_old_arguments(module: ModuleType, path: str, renames: Mapping[str, str]) -> None:
    owner_name, _, name = path.rpartition(".")
    owner = getattr(module, owner_name) if owner_name else module
    target = getattr(owner, name)
    if inspect.isclass(target):
        constructor = "__new__" if issubclass(target, tuple) else "__init__"
        setattr(target, constructor, _taking_old_arguments(getattr(target, constructor), renames))
        setattr(target, "renamed_arguments", renames)  # noqa: B010
    elif inspect.ismethod(target):  # a class method, which a subclass must get for itself
        setattr(owner, name, classmethod(_taking_old_arguments(target.__func__, renames)))
    else:
        setattr(owner, name, _taking_old_arguments(target, renames))


class _LoaderWithOldNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        for path, renames in _entries_of(module, ARGUMENTS).items():
            _add_old_arguments(module, path, renames)
        for class_name, renames in _entries_of(module, MEMBERS).items():
            for old, new in renames.items():
                _add_old_member(getattr(module, class_name), old, new)
        if module.__name__ in NAMES:
            _add_old_names(module, NAMES[module.__name__])


class _MovedModuleLoader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        # Python returns whatever is in sys.modules afterwards, so both names give one and the same module.
        sys.modules[module.__name__] = importlib.import_module(MODULES[module.__name__])


class _Finder(MetaPathFinder):
    def __init__(self) -> None:
        self._modules_with_old_names = {key.partition(":")[0] for key in (*NAMES, *MEMBERS, *ARGUMENTS)}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in MODULES:
            return ModuleSpec(name, _MovedModuleLoader())
        if name not in self._modules_with_old_names:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is not None and spec.origin is not None:
            spec.loader = _LoaderWithOldNames(name, spec.origin)
        return spec


def install() -> None:
    sys.meta_path.insert(0, _Finder())
