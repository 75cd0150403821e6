"""The agent: makes this node's processes match the journal, and tells the store how they do."""

import logging
import shutil
import signal
import threading
import time

from yeto.agent.child import Child
from yeto.agent.policy import decide, watched_node
from yeto.errors import YetoError
from yeto.exchange import heartbeats
from yeto.exchange.assignment import Assignment
from yeto.exchange.entries import End
from yeto.exchange.heartbeats import Heartbeat, read_heartbeat
from yeto.exchange.journal import Journal
from yeto.exchange.state import RunState
from yeto.processes import adopt_orphans, sweep_descendants

log = logging.getLogger(__name__)
GRACE_S = 3.0
_POLL_S = 0.25
_OWN_STALL_S = 10.0


class Agent:
    def __init__(self, assignment: Assignment) -> None:
        self.assignment, self.node = assignment, assignment.node
        self.run = assignment.open_run()
        self.journal = Journal(self.run)
        self.children: dict[str, Child] = {}
        self.beats = 0
        self.last_beat = time.monotonic()
        self.heard: tuple[int | None, float] = (None, time.monotonic())
        self.silence: dict[str, float] = {}
        self.terminated = threading.Event()

    def serve(self) -> None:
        adopt_orphans()  # as well as the supervisor, which may be killed
        signal.signal(signal.SIGTERM, lambda *_: self.terminated.set())
        try:
            while self._is_wanted(state := self._enter_decisions()):
                self._start_children(state)
                if not self.beats or time.monotonic() - self.last_beat > heartbeats.INTERVAL_S:
                    self._listen(state)
                    self._beat()
                time.sleep(_POLL_S)
        except OSError as error:
            self._fail(f"The agent on {self.node} failed: {error}")
        finally:
            self._end_children()
        self._beat(exited=True)

    def _is_wanted(self, state: RunState) -> bool:
        return state.end is None and state.launch_number == self.assignment.launch

    def _fail(self, reason: str) -> None:
        self.journal.end(End(state="failed", reason=reason), self.assignment.launch)

    def _enter_decisions(self) -> RunState:
        if self.terminated.is_set():
            self.journal.end(
                End(state="stopped", reason=f"The agent on {self.node} got SIGTERM."), self.assignment.launch
            )
        # A trainer's other nodes finish a moment before its first enters the end.
        ended = [child for child in self.children.values() if not child.is_running]
        exits = {
            child.plan.island: child.obituary() for child in ended if not child.process or child.process.returncode
        }
        islands = {worker.island for worker in self.assignment.workers}
        return self.journal.append(lambda state: decide(state, self.assignment.launch, islands, exits, self.silence))

    def _start_children(self, state: RunState) -> None:
        for plan in self.assignment.workers:
            if plan.island in state.incarnations and plan.island not in self.children:
                self.children[plan.island] = Child(plan, state.incarnations[plan.island], self.run, self.node)

    def _listen(self, state: RunState) -> None:
        """Silence is measured on our own clock, and only while we can reach the store ourselves."""
        if peer := watched_node(state, self.node):
            found = read_heartbeat(self.run, peer, self.assignment.launch)
            counter, now = found[0].counter if found else None, time.monotonic()
            if counter != self.heard[0] or now - self.last_beat > _OWN_STALL_S:
                self.heard = counter, now
            self.silence = {peer: now - self.heard[1]}

    def _beat(self, exited: bool = False) -> None:
        self.beats, self.last_beat = self.beats + 1, time.monotonic()
        for child in self.children.values():
            child.ship_log()
        if self.journal.state.launch_number == self.assignment.launch:  # the key is a newer agent's otherwise
            workers = {island: child.report() for island, child in self.children.items()}
            heartbeat = Heartbeat(launch=self.assignment.launch, counter=self.beats, workers=workers, exited=exited)
            self.run.store.put(self.run.heartbeat_key(self.node), heartbeat.encode())

    def _end_children(self) -> None:
        # After a run has finished, its workers are leaving anyway, and a signal would fill their logs with noise.
        finished = self.journal.state.end is not None and self.journal.state.end.state == "finished"
        for child in self.children.values():
            if child.process and not finished:
                child.process.terminate()
        deadline = time.monotonic() + GRACE_S
        while time.monotonic() < deadline and any(child.is_running for child in self.children.values()):
            time.sleep(0.05)
        sweep_descendants()
        for child in self.children.values():
            shutil.rmtree(child.folder / "releases", ignore_errors=True)


def main() -> None:
    try:
        Agent(Assignment.load()).serve()
    except YetoError as error:
        log.error("giving up, with every worker ended: %s", error)  # starting again would meet the same store
