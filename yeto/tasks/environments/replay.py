"""Records what an episode asks of its environment, so that the very same turns can be put to a fresh instance."""

from typing import Any, Protocol

from yeto.tasks.chat.messages import Message
from yeto.tasks.environments.observation import Observation
from yeto.tasks.workers.process import CallFailed


class Session(Protocol):
    """One open episode. Any call may raise CallFailed."""

    async def reset(self) -> Observation: ...

    async def step(self, message: Message) -> Observation: ...

    async def use(self, name: str, arguments: dict[str, Any]) -> str:
        """Call one of the observation's `method_tools`. What it raises comes back as text for the model."""

    async def finish(self) -> Observation:
        """The model has no turn or no room left."""


Script = list[tuple[str, tuple[Any, ...]]]
"""A session's calls, each as the method's name and its arguments."""


class RecordingSession:
    """Adds each call to `script` before it is made."""

    def __init__(self, session: Session, script: Script) -> None:
        self._session = session
        self._script = script

    async def reset(self) -> Observation:
        self._script.append(("reset", ()))
        return await self._session.reset()

    async def step(self, message: Message) -> Observation:
        self._script.append(("step", (message,)))
        return await self._session.step(message)

    async def use(self, name: str, arguments: dict[str, Any]) -> str:
        self._script.append(("use", (name, arguments)))
        return await self._session.use(name, arguments)

    async def finish(self) -> Observation:
        self._script.append(("finish", ()))
        return await self._session.finish()


async def replay(session: Session, script: Script, failed_at: list[int]) -> None:
    """Make the script's calls again. The place of one that fails is added to `failed_at`."""
    for place, (method, arguments) in enumerate(script):
        try:
            result = await getattr(session, method)(*arguments)
        except CallFailed:
            failed_at.append(place)
            raise
        if isinstance(result, Observation) and result.done:  # a game of chance may end sooner this time
            return
