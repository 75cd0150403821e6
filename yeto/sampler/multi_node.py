"""A replica across nodes. Its first node takes the requests, and tells the others through the store what to run."""

import asyncio
from collections.abc import Coroutine
from typing import Any

import aiohttp

from yeto.config.nodes import slug
from yeto.exchange.assignment import WorkerContext
from yeto.exchange.records import Malformed, Record, read
from yeto.exchange.releases.mirror import Mirror
from yeto.hardware.failures import signatures
from yeto.sampler.process import CannotStart, EngineProcess, point


class Cue(Record):
    release: str
    """To have ready."""
    start: int = 0
    """Goes up whenever the engines must start afresh."""
    serve: str = ""
    """The release that they then serve."""
    attempt: int = 0
    rpc_port: int = 0


class Reply(Record):
    release: str = ""
    damage: str | None = None
    """Why it could not build that release."""
    start: int = 0
    failure: str | None = None
    """How that start's engine ended."""


def _key(context: WorkerContext, node: str) -> str:
    return f"{context.journal.run.folder}/replicas/{context.journal.incarnation:010d}/{slug(node)}"


class Head:
    def __init__(self, context: WorkerContext, peers: list[str]) -> None:
        self._context = context
        self._peers = peers
        self._store = context.journal.run.store
        self._cue = Cue(release="")

    async def _tell(self, **changes: object) -> None:
        self._cue = self._cue.model_copy(update=changes)
        await asyncio.to_thread(self._store.put, _key(self._context, self._context.assignment.node), self._cue.encode())

    async def _replies(self) -> dict[str, Reply]:
        await asyncio.sleep(self._store.poll_seconds)
        readings = {
            peer: asyncio.to_thread(read, Reply, self._store, _key(self._context, peer)) for peer in self._peers
        }
        return {peer: await reply or Reply() for peer, reply in readings.items()}

    async def announce(self, release: str) -> None:
        await self._tell(release=release)

    async def wait_until_built(self) -> None:
        replies = await self._replies()
        while any(reply.release != self._cue.release for reply in replies.values()):
            replies = await self._replies()
        for peer, reply in replies.items():
            if reply.damage:
                raise Malformed(f"On {peer},", reply.damage)

    async def start(self, release: str, attempt: int, rpc_port: int) -> None:
        await self._tell(start=self._cue.start + 1, serve=release, attempt=attempt, rpc_port=rpc_port)

    async def peer_failure(self) -> str:
        """Returns once a peer's engine has ended."""
        while True:
            for peer, reply in (await self._replies()).items():
                if reply.start == self._cue.start and reply.failure:
                    return f"On {peer}: {reply.failure}"

    async def unless_a_peer_fails(self, starting: Coroutine[Any, Any, None]) -> None:
        own_start = asyncio.create_task(starting)
        peer_failure = asyncio.create_task(self.peer_failure())
        done, pending = await asyncio.wait([own_start, peer_failure], return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
        if own_start not in done:
            # The peer has diagnosed its own log, and its message ends with what it found.
            message = peer_failure.result()
            raise CannotStart(message, next((known for known in signatures() if message.endswith(str(known))), None))
        own_start.result()


async def follow_head(context: WorkerContext, head: str, mirror: Mirror, session: aiohttp.ClientSession) -> None:
    """The whole work of a replica's other nodes."""
    store = context.journal.run.store
    [plan] = context.plan.engines
    reply = Reply()
    built = None
    engine = None
    while True:
        await asyncio.to_thread(context.journal.refresh)
        context.report_progress()
        cue = await asyncio.to_thread(read, Cue, store, _key(context, head)) or Cue(release="")
        before = reply
        if cue.start != reply.start:
            if engine:
                await engine.stop()
            if built and built.release == cue.serve:
                await asyncio.to_thread(mirror.adopt, built)
                built = None
            assert mirror.current and mirror.current.release == cue.serve, "the head waits until it is built"
            link = mirror.folder / "engine"
            point(link, mirror.current.folder)
            engine = EngineProcess(plan, link, session, cue.attempt, cue.rpc_port)
            reply = reply.model_copy(update={"start": cue.start, "failure": None})
            context.progress.update(ready=True, release=mirror.current.manifest.step, digest=mirror.current.digest)
        elif cue.release != reply.release:
            if built:
                await asyncio.to_thread(mirror.discard, built)
            try:
                building = asyncio.ensure_future(asyncio.to_thread(mirror.build, cue.release))
                while not (await asyncio.wait([building], timeout=0.5))[0]:
                    context.report_progress()
                built = building.result()
                damage = None
            except Malformed as error:
                built = None
                damage = str(error)
            reply = reply.model_copy(update={"release": cue.release, "damage": damage})
        elif engine and engine.status is not None:
            failure = await engine.failure(f"exited with status {engine.status}")
            reply = reply.model_copy(update={"failure": str(failure)})
            engine = None
        if reply != before:
            await asyncio.to_thread(store.put, _key(context, context.assignment.node), reply.encode())
        await asyncio.sleep(max(0.25, store.poll_seconds))
