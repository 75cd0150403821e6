"""A process that calls rewards and tools: a JSON line of arguments in, and a JSON line out."""

import asyncio
import functools
import importlib.machinery
import importlib.util
import inspect
import json
import math
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from yeto.errors import suggestion
from yeto.processes import die_with_parent
from yeto.tasks.built_in import BUILT_IN
from yeto.tasks.function_files import split_function

_MAX_EXTRAS = 64


@functools.cache
def _module(file: Path) -> Any:
    sys.path.insert(0, str(file.parent))
    loader = importlib.machinery.SourceFileLoader(f"yeto_user_{len(sys.modules)}", str(file))
    module = sys.modules[loader.name] = importlib.util.module_from_spec(
        importlib.machinery.ModuleSpec(loader.name, loader)
    )
    module.__file__ = str(file)
    loader.exec_module(module)
    return module


@functools.cache
def _load(name: str) -> Callable[..., Any]:
    file, own = split_function(name)
    if file is None:
        return BUILT_IN[own]
    function: Callable[..., Any] | None = getattr(_module(file), own, None)
    if not callable(function):
        functions = [key for key, value in vars(_module(file)).items() if inspect.isfunction(value)]
        raise LookupError(
            f"{file.name} has no function {own!r}. {suggestion(own, functions) if functions else 'Define it.'}"
        )
    return function


_loop = functools.cache(asyncio.new_event_loop)


def _awaited(result: Any) -> Any:
    return _loop().run_until_complete(result) if inspect.isawaitable(result) else result


def _number(value: Any) -> float | None:
    try:
        return float(value) if hasattr(value, "__float__") and math.isfinite(value) and abs(value) <= 1e30 else None
    except (TypeError, ValueError, OverflowError):
        return None


def score(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, float]:
    result = _awaited(function(**arguments))
    found = result if isinstance(result, dict) else {"score": result}
    total = _number(found.get("score"))
    if total is None:
        raise TypeError(f"it returned {repr(result)[:80]}, and must return a finite number, or a dict with `score`")
    numbers = [(str(key)[:64], number) for key, value in found.items() if (number := _number(value)) is not None]
    return dict(numbers[:_MAX_EXTRAS]) | {"score": total}


def describe(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """A tool as chat templates take it, from its signature and its docstring."""
    from pydantic import TypeAdapter

    parameters = inspect.signature(function).parameters
    untyped = [name for name, each in parameters.items() if each.annotation is each.empty]
    if untyped:
        raise TypeError(f"the parameter {untyped[0]!r} has no type. Annotate it")
    schema = TypeAdapter(cast(Any, function)).json_schema()
    properties = {name: {k: v for k, v in each.items() if k != "title"} for name, each in schema["properties"].items()}
    shown = {key: value for key, value in schema.items() if key != "additionalProperties"} | {"properties": properties}
    return {"description": inspect.getdoc(function) or "", "parameters": shown}


def use(function: Callable[..., Any], arguments: dict[str, Any]) -> str:
    from pydantic import ValidationError, validate_call

    try:
        result = _awaited(validate_call(function)(**arguments))
    except ValidationError as failure:
        raise TypeError(
            "; ".join(f"{'.'.join(map(str, error['loc']))}: {error['msg']}" for error in failure.errors())
        ) from None
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)


def _failure(error: BaseException, name: str) -> dict[str, Any]:
    frames = traceback.extract_tb(error.__traceback__)
    own = [each for each in frames if ":" in name and each.filename.startswith(f"{Path(name).parent}/")]
    own = [each for each in own if each.filename != __file__]
    cause = f"{type(error).__name__}: {error}"[:1000]
    return {
        "error": cause,
        "place": f"{own[-1].filename}:{own[-1].lineno}: " if own else "",
        "traceback": "".join(traceback.format_list(own[-5:])),
        "lacks_module": isinstance(error, ModuleNotFoundError),
    }


def main() -> None:
    die_with_parent()
    # The function's own prints go to the log, and it can't read our requests.
    requests = os.fdopen(os.dup(0))
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    actions: dict[str, Callable[..., Any]] = {"score": score, "describe": describe, "use": use}
    for line in requests:
        action, name, arguments = json.loads(line)
        try:
            reply = {"result": actions[action](_load(name), arguments)}
        except (Exception, SystemExit) as error:
            reply = _failure(error, name)
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
