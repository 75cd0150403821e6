"""Updates weights by starting the engine afresh. It is slow, and works for every format."""

from yeto.exchange.releases.mirror import LocalRelease
from yeto.serving.weight_updates.base import Engine


class Restart:
    async def apply(self, engine: Engine, release: LocalRelease) -> None:
        await engine.restart(release)
