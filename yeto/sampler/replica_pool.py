"""A node's replicas: which one gets a request, changing their weights in turn, and mending one that fails."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from yeto.exchange.releases.mirror import LocalRelease
from yeto.sampler.client import EngineClient, EngineError, RequestRefused
from yeto.sampler.multi_node import Head
from yeto.sampler.replica import Replica

log = logging.getLogger(__name__)
MAX_FAULTS_IN_A_ROW = 5
_REQUESTS_PER_REPLICA = 256


@dataclass(eq=False)
class ReplicaSlot:
    replica: Replica
    serving: LocalRelease | None = None
    """None while it takes no new request."""
    requests: int = 0
    faults: int = 0
    busy: asyncio.Event = field(default_factory=asyncio.Event)
    nudged: asyncio.Event = field(default_factory=asyncio.Event)
    fault: EngineError | None = None


class ReplicaPool:
    """With `interrupts`, a swap does not wait for running answers, and their owners continue them elsewhere."""

    def __init__(self, replicas: list[Replica], *, interrupts: bool, head: Head | None = None) -> None:
        self.replicas = replicas
        self.interrupts = interrupts
        self._head = head
        self._seats = [ReplicaSlot(replica) for replica in replicas]
        self._changed = asyncio.Condition()
        self._turn = asyncio.Lock()
        self._target: LocalRelease | None = None
        self._waiting: Counter[int] = Counter()
        self._first_served: float | None = None
        self._swapping_s = self.last_swap_s = 0.0

    @property
    def needed_step(self) -> int:
        """The newest release that some waiting request insists on."""
        return max(+self._waiting, default=0)

    @property
    def swap_share(self) -> float:
        """Of the replicas' time since they first served."""
        elapsed = time.monotonic() - self._first_served if self._first_served else 0
        return min(1.0, self._swapping_s / (len(self._seats) * elapsed)) if elapsed else 0.0

    @property
    def waiting_for(self) -> str | None:
        if self._target and not any(seat.serving for seat in self._seats):
            return f"its engine to load release {self._target.manifest.step}"
        return f"release {self.needed_step}" if self._target and self.needed_step > self._target.manifest.step else None

    async def _notify(self) -> None:
        async with self._changed:
            self._changed.notify_all()

    def _open_to(self, oldest_step: int) -> list[ReplicaSlot]:
        free = (seat for seat in self._seats if seat.requests < _REQUESTS_PER_REPLICA and not seat.fault)
        return [seat for seat in free if seat.serving and seat.serving.manifest.step >= oldest_step]

    @contextlib.asynccontextmanager
    async def serving(self, oldest_step: int) -> AsyncIterator[tuple[EngineClient, LocalRelease]]:
        """The least busy replica whose release is new enough. It keeps that release until the block ends."""
        self._waiting[oldest_step] += 1
        async with self._changed:
            seat = min(await self._changed.wait_for(lambda: self._open_to(oldest_step)), key=lambda seat: seat.requests)
        self._waiting -= Counter([oldest_step])
        assert seat.serving
        seat.requests += 1
        seat.busy.set()
        try:
            yield seat.replica.client, seat.serving
            seat.faults = 0
        except EngineError as error:
            if not isinstance(error, RequestRefused):
                seat.fault = seat.fault or error
                seat.nudged.set()
            raise
        finally:
            seat.requests -= 1
            if not seat.requests:
                seat.busy.clear()
            await self._notify()

    async def swap_to(self, copy: LocalRelease) -> None:
        """Returns once every replica serves it, so that the copy before it can go."""
        self._target = copy
        for seat in self._seats:
            seat.nudged.set()
        async with self._changed:
            await self._changed.wait_for(lambda: all(seat.serving is copy for seat in self._seats))
        self._first_served = self._first_served or time.monotonic()

    async def run(self) -> None:
        await asyncio.gather(*map(self._tend, self._seats))

    async def _tend(self, seat: ReplicaSlot) -> None:
        while True:
            await self._next_event(seat)
            if seat.fault:
                await self._mend(seat)
            elif not seat.replica.process:
                await self._load(seat)
            elif seat.serving is not self._target:
                async with self._turn:  # the others go on sampling
                    await self._swap(seat)

    async def _next_event(self, seat: ReplicaSlot) -> None:
        if not seat.fault and (seat.serving is self._target):
            seat.nudged.clear()
            await self._unless_it_fails(seat, asyncio.create_task(seat.nudged.wait()))

    async def _unless_it_fails(self, seat: ReplicaSlot, task: "asyncio.Task[object]") -> None:
        watches: list[asyncio.Task[object]] = []
        process = seat.replica.process
        if process:
            watches.append(asyncio.create_task(process.watch(seat.replica.settings.hang_s, seat.busy)))
            if self._head:
                watches.append(asyncio.create_task(self._head.peer_failure()))
        done, pending = await asyncio.wait([task, *watches], return_when=asyncio.FIRST_COMPLETED)
        for unfinished in pending:
            unfinished.cancel()
        for finished in done:
            result = finished.result()
            if result and finished is not task:
                seat.fault = EngineError(str(result))

    async def _drain(self, seat: ReplicaSlot) -> None:
        while seat.requests and not seat.fault:
            if self.interrupts:  # again and again, since a request may have been on its way
                with contextlib.suppress(EngineError):
                    await seat.replica.client.interrupt()
            async with self._changed:
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._changed.wait_for(lambda: not seat.requests), 0.5)

    async def _swap(self, seat: ReplicaSlot) -> None:
        seat.serving = None
        await self._unless_it_fails(seat, asyncio.create_task(self._drain(seat)))
        if not seat.fault:
            self.last_swap_s = await self._load(seat)
            self._swapping_s += self.last_swap_s

    async def _load(self, seat: ReplicaSlot) -> float:
        started = time.monotonic()
        target = self._target
        assert target
        await seat.replica.load_release(target)
        seat.serving = target
        await self._notify()
        return time.monotonic() - started

    async def _mend(self, seat: ReplicaSlot) -> None:
        seat.serving = None
        seat.faults = seat.faults + 1
        if seat.faults >= MAX_FAULTS_IN_A_ROW and seat.replica.process:
            failure = await seat.replica.process.failure(
                f"failed {seat.faults} times in a row. {seat.fault}".rstrip(".")
            )
            raise failure
        log.warning("restarting the engine: %s", seat.fault)
        seat.replica.restarts += 1
        await seat.replica.stop(grace=0)
        async with self._changed:
            await self._changed.wait_for(lambda: not seat.requests)
        seat.fault = None
        await self._load(seat)
