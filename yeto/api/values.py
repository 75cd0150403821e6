"""Between a Python caller's values and the commands' own."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def json_text(value: Any) -> str:
    def plain(inner: Any) -> Any:
        if dataclasses.is_dataclass(inner) and not isinstance(inner, type):
            return dataclasses.asdict(inner)
        return inner.model_dump() if hasattr(inner, "model_dump") else str(inner)

    return json.dumps(value, indent=2, default=plain)


def as_json(value: Any) -> Any:
    """The dicts and lists that `--json` prints for `value`."""
    return json.loads(json_text(value))


def override_texts(overrides: Mapping[str, Any] | Sequence[str]) -> list[str]:
    """Overrides as `--set` takes them."""
    if isinstance(overrides, str):
        return [overrides]
    if not isinstance(overrides, Mapping):
        return list(overrides)
    texts = []
    for key, value in overrides.items():
        plain = str(value) if isinstance(value, Path) else value
        texts.append(f"{key}={json.dumps(plain, ensure_ascii=False, default=str)}")
    return texts


def outside_event_loop(function: Callable[P, T]) -> Callable[P, T]:
    """A notebook's thread runs an event loop already, so there the function gets a thread for its own."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        import asyncio
        from concurrent.futures import ThreadPoolExecutor

        if asyncio._get_running_loop() is None:
            return function(*args, **kwargs)
        return ThreadPoolExecutor(1).submit(function, *args, **kwargs).result()

    return call
