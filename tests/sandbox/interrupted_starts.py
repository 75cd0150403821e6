"""Interrupts a bubblewrap box's start at each of many moments, and fails if anything is left."""

import asyncio
import contextlib
import os
import signal
import time

import psutil

from yeto.processes import adopt_orphans, living_descendants, sweep_descendants, wait_until_ended
from yeto.sandbox.link import Link
from yeto.sandbox.runtimes import bubblewrap
from yeto.sandbox.sandboxes import Sandboxes

runtime = bubblewrap.Bubblewrap()
spec = Sandboxes().spec()


async def start_and_close():
    await (await Link.start(runtime, spec)).close()


def cancel_after(seconds):
    with contextlib.suppress(asyncio.TimeoutError):
        asyncio.run(asyncio.wait_for(start_and_close(), seconds))


def kill_after(seconds):
    owner = os.fork()
    if not owner:
        signal.setitimer(signal.ITIMER_REAL, seconds)  # like SIGKILL, it ends a process at once
        asyncio.run(start_and_close())
        os._exit(0)
    os.waitpid(owner, 0)


adopt_orphans()
asyncio.run(start_and_close())
descriptors = psutil.Process().num_fds()
for step in range(60):
    delay = 0.0002 * 1.1**step  # up to 55 ms
    cancel_after(delay)
    kill_after(delay)
wait_until_ended(living_descendants(os.getpid()), time.monotonic() + 20)
left = living_descendants(os.getpid())
sweep_descendants()
assert not left, left
assert psutil.Process().num_fds() == descriptors
