"""A process that calls one reward function: a JSON line of arguments in, and a JSON line out."""

import asyncio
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
from typing import Any

from yeto.errors import suggestion
from yeto.processes import die_with_parent
from yeto.tasks.built_in import BUILT_IN
from yeto.tasks.reward_files import split_reward


def _load(reward: str) -> Callable[..., Any]:
    file, name = split_reward(reward)
    if file is None:
        return BUILT_IN[name]
    sys.path.insert(0, str(file.parent))
    loader = importlib.machinery.SourceFileLoader("yeto_user_reward", str(file))
    module = sys.modules[loader.name] = importlib.util.module_from_spec(
        importlib.machinery.ModuleSpec(loader.name, loader)
    )
    module.__file__ = str(file)
    loader.exec_module(module)
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        functions = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise LookupError(
            f"{file.name} has no function {name!r}. {suggestion(name, functions) if functions else 'Define it.'}"
        )
    return function


def _score(function: Callable[..., Any], arguments: dict[str, Any], loop: asyncio.AbstractEventLoop) -> float:
    result = function(**arguments)
    result = loop.run_until_complete(result) if inspect.isawaitable(result) else result
    score: Any = result.get("score") if isinstance(result, dict) else result
    if not hasattr(score, "__float__") or not math.isfinite(score) or abs(float(score)) > 1e30:
        raise TypeError(f"it returned {repr(result)[:80]}, and must return a finite number, or a dict with `score`")
    return float(score)


def _failure(error: BaseException, reward: str) -> dict[str, Any]:
    folder = str(Path(reward).parent)
    own = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if ":" in reward and frame.filename.startswith(folder)
    ]
    own = [frame for frame in own if frame.filename != __file__]
    place = f"{own[-1].filename}:{own[-1].lineno}: " if own else ""
    return {
        "error": f"{place}{type(error).__name__}: {error}"[:1000],
        "lacks_module": isinstance(error, ModuleNotFoundError),
    }


def main(reward: str) -> None:
    die_with_parent()
    # The function's own prints go to the log, and it can't read our requests.
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    loop, function = asyncio.new_event_loop(), None
    for line in requests:
        try:
            function = function or _load(reward)
            reply: dict[str, Any] = {"score": _score(function, json.loads(line), loop)}
        except (Exception, SystemExit) as error:
            reply = _failure(error, reward)
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
