"""What yeto keeps on the launcher's machine."""

import contextlib
import os
from pathlib import Path

from yeto.config.store_address import StoreAddress
from yeto.exchange.records import Malformed, Record, decode


def state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "yeto"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "yeto"


class LastLaunch(Record):
    store: StoreAddress
    run: str
    inventory: str

    def save(self) -> None:
        with contextlib.suppress(OSError):  # without it, later commands only need --store
            state_folder().mkdir(parents=True, exist_ok=True)
            scratch = state_folder() / f"last-launch.{os.getpid()}"
            scratch.write_bytes(self.encode())
            scratch.replace(state_folder() / "last-launch.json")

    @classmethod
    def load(cls) -> "LastLaunch | None":
        path = state_folder() / "last-launch.json"
        try:
            return decode(cls, path.read_bytes(), str(path))
        except (OSError, Malformed):
            return None
