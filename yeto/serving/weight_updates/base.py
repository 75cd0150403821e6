"""What every way of updating weights offers, and what it may ask of an engine."""

from typing import Protocol

from yeto.exchange.releases.mirror import LocalRelease
from yeto.serving.client import EngineClient


class Engine(Protocol):
    @property
    def client(self) -> EngineClient: ...

    async def restart(self, release: LocalRelease) -> None:
        """Stop the engine's process if it runs, and start one on `release`."""


class WeightUpdate(Protocol):
    async def apply(self, engine: Engine, release: LocalRelease) -> None:
        """Make the engine serve `release`. No request is running, and the replica runs the probe afterwards."""
