"""Updates weights by having the running engine read the release's folder."""

import asyncio
from dataclasses import dataclass

from yeto.exchange.releases.mirror import LocalRelease
from yeto.serving.client import EngineError
from yeto.serving.process import START_TIMEOUT_S
from yeto.serving.weight_updates.base import Engine


@dataclass(frozen=True)
class Reload:
    method: str = "reload_weights"
    """The method of the engine's workers that does it."""

    async def apply(self, engine: Engine, release: LocalRelease) -> None:
        try:
            await asyncio.wait_for(engine.client.reload(release.folder, self.method), START_TIMEOUT_S)
        except asyncio.TimeoutError:
            raise EngineError(f"The reload took more than {START_TIMEOUT_S} s.") from None
