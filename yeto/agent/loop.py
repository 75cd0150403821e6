"""The agent: makes this node's processes match the journal, and tells the store how they do."""

import contextlib
import logging
import shutil
import signal
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from yeto.agent.cards import CardWatcher
from yeto.agent.outages import OutageLog
from yeto.agent.restart_policy import (
    Observations,
    backoff_s,
    decide,
    is_halted,
    on_agent_failure,
    on_sigterm,
    watched_node,
)
from yeto.agent.standby import Standby, can_stand_by
from yeto.agent.worker_log import mask_file, remember_secrets_of
from yeto.agent.worker_process import WorkerProcess
from yeto.errors import YetoError
from yeto.exchange.journal.entries import Fault
from yeto.exchange.journal.journal import Journal
from yeto.exchange.journal.state import RunState
from yeto.exchange.nodes import heartbeats
from yeto.exchange.nodes.assignment import FILE, Assignment, WorkerPlan, run_folder
from yeto.exchange.nodes.colocation import clear_marks
from yeto.exchange.nodes.heartbeats import Heartbeat, read_heartbeat
from yeto.processes import adopt_orphans, sweep_descendants
from yeto.store.base import StoreError

log = logging.getLogger(__name__)
GRACE_S = 3.0
_POLL_S = 0.25
_OWN_STALL_S = 10.0
_STORE_PATIENCE_S = 1.0
"""One request's patience. The loop waits out anything longer, since it must mind its workers meanwhile."""
LONGEST_OUTAGE_S = 86_400
"""After it, or after faults.hold_s if that is longer, the store is taken to be gone for good."""
_LAST_WORDS_S = 60
_STANDBY_AFTER_S = 30
"""Counted from the trainer's first release. Its own start, and then the engines', have the processor to themselves."""

T = TypeVar("T")


def placed_command(plan: WorkerPlan, state: RunState, node: str) -> list[str]:
    """The worker's command. A trainer's torchrun is told its present nodes, which a fault may have changed."""
    nodes = state.placements[plan.island]
    address, port = state.spec.addresses.get(nodes[0], ("", 0))
    flags = {"--nnodes": len(nodes), "--node-rank": nodes.index(node), "--master-addr": address, "--master-port": port}
    argv = []
    for word in plan.filled(incarnation=state.incarnations[plan.island]):
        flag = word.partition("=")[0]
        argv.append(f"{flag}={flags[flag]}" if flag in flags else word)
    return argv


class Agent:
    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        remember_secrets_of(assignment)
        self.node = assignment.node
        self.children: dict[str, WorkerProcess] = {}
        self.standbys: dict[str, Standby] = {}
        self.not_before: dict[int, float] = {}
        self.beats = 0
        self.last_beat = self.last_free = time.monotonic()
        self.heard: tuple[object, float] = (None, time.monotonic())
        self.silence: dict[str, float] = {}
        self.terminated = threading.Event()
        self.outages = OutageLog()
        self._worker_waited_at = float("-inf")
        self.run = assignment.open_run(_STORE_PATIENCE_S, self.outages.note)
        self.journal = self._outlasting_outages(lambda: Journal(self.run))
        self.faults = self._outlasting_outages(lambda: self.journal.require_entry(assignment.launch)).spec.job.faults
        self.cards = CardWatcher(assignment.cards, self.faults.silence_s / 2)

    def serve(self) -> None:
        adopt_orphans()  # as well as the supervisor, which may be killed
        clear_marks()  # the supervisor has swept an earlier agent's workers
        signal.signal(signal.SIGTERM, lambda *_: self.terminated.set())
        threading.Thread(target=self._keep_roll, daemon=True).start()
        try:
            while self._outlasting_outages(self._run_round):
                time.sleep(_POLL_S)
        except OSError as error:
            fault = Fault(node=self.node, what=f"The agent on {self.node} failed: {error}", kind="node")
            self._outlasting_outages(
                lambda: self.journal.append(lambda state: on_agent_failure(state, fault, self.assignment.launch))
            )
        finally:
            self._end_children()
        self._outlasting_outages(lambda: self._beat(exited=True), _LAST_WORDS_S)

    def _run_round(self) -> bool:
        """Do one round of the loop. Returns False once this node is to leave the run."""
        state = self._append_decisions()
        if not state or not self._is_wanted(state):
            return False
        self._match_children(state)
        if not self.beats or time.monotonic() - self.last_beat > heartbeats.INTERVAL_S:
            self._listen(state)
            self._beat()
        return True

    def _outlasting_outages(self, work: Callable[[], T], longest_s: float | None = None) -> T:
        """Whatever is wrong with the store, try until it is back. The cards are freed after faults.hold_s."""
        started = time.monotonic()
        hold_s = self.assignment.hold_s
        are_cards_free = False
        while True:
            try:
                return work()
            except StoreError as error:
                waited = time.monotonic() - started
                if self.terminated.is_set() or waited > (longest_s or max(LONGEST_OUTAGE_S, hold_s)):
                    raise
                if waited > hold_s and not are_cards_free:
                    log.warning("freeing the cards after %.0f s: %s", waited, error)
                    self._free_cards(str(error), waited)
                    are_cards_free = True
                self.outages.note(str(error))
            time.sleep(1)
            self._excuse_everyone()

    def _free_cards(self, cause: str, seconds: float) -> None:
        for child in self.children.values():
            child.blame_store(cause, seconds)
        self._kill_children()

    def _excuse_everyone(self) -> None:
        """Forgive other nodes and the workers the time in which this node could not look."""
        now = time.monotonic()
        self.heard = (None, now)
        self.silence = {}
        self.last_free = now
        for child in self.children.values():
            child.excuse()

    def _keep_standby(self, child: WorkerProcess) -> None:
        island = child.plan.island
        is_settled = child.is_running and child.seconds_ready() > _STANDBY_AFTER_S
        if is_settled and island not in self.standbys and can_stand_by(child.plan):
            with contextlib.suppress(OSError):  # a restart is only slower without it
                self.standbys[island] = Standby(child.plan)

    def _start_child(self, plan: WorkerPlan, state: RunState, incarnation: int) -> None:
        standby = self.standbys.pop(plan.island, None)
        if standby and standby.process.poll() is not None:
            standby = None
        argv = placed_command(plan, state, self.node)
        self.children[plan.island] = WorkerProcess(plan, argv, incarnation, self.run, self.node, standby)

    def _kill_children(self) -> None:
        sweep_descendants()
        clear_marks()
        self.standbys.clear()
        for child in self.children.values():
            for folder in filter(lambda path: path.is_dir(), child.folder.glob("*")):
                shutil.rmtree(folder, ignore_errors=True)

    def _keep_roll(self) -> None:
        while True:
            time.sleep(heartbeats.ROLL_INTERVAL_S)
            state = self.journal.state
            first = next((node for node in state.agents if node not in state.excluded), None)
            if len(state.agents) > heartbeats.ROLL_NODES and first == self.node:
                with contextlib.suppress(YetoError):  # readers do without it
                    heartbeats.write_roll(self.run, state)

    def _is_wanted(self, state: RunState) -> bool:
        return state.end is None and state.agents.get(self.node) == self.assignment.launch

    def _append_decisions(self) -> RunState | None:
        """None if this node is to leave a run that goes on."""
        state = self.journal.refresh()
        now = time.monotonic()
        if self.terminated.is_set() and self._is_wanted(state):
            state = self.journal.append(lambda state: on_sigterm(state, self.node))
            if not state.stopping:
                return None
        if now - self.last_beat > _OWN_STALL_S:
            self._excuse_everyone()
        for cause in filter(None, [child.new_store_trouble() for child in self.children.values()]):
            self.outages.note(cause)
            self._worker_waited_at = now
        if not self._is_wanted(state) or not is_halted(state):
            self.last_free = now
        faults = {}
        for child in self.children.values():
            fault = child.fault(self.faults.hang_s)
            if fault:
                faults[child.incarnation] = fault
        card_fault = self.cards.fault and f"On {self.node}: {self.cards.fault}"
        seen = Observations(
            self.node,
            self.assignment.launch,
            faults,
            self.silence,
            card_fault,
            self.cards.are_well,
            now - self.last_free,
        )
        return self.journal.append(lambda state: decide(state, seen)) if decide(state, seen) else state

    def _match_children(self, state: RunState) -> None:
        for plan in self.assignment.workers:
            wanted = state.incarnations[plan.island] if self.node in state.placements.get(plan.island, ()) else None
            rescues = state.spec.job.rescues and plan.island == state.spec.trainer.name
            child = self.children.get(plan.island)
            if child and child.incarnation != wanted:
                if rescues and child.is_leaving(state.spec.job.checkpoint.grace_s):
                    continue
                del self.children[plan.island]
                child.remove([*self.children.values(), *self.standbys.values()])
            elif child:
                self._keep_standby(child)
            if wanted is not None and plan.island not in self.children and not state.stopping:
                if rescues and self._rendezvous_is_taken(state):
                    continue
                delay = backoff_s(state.failures.get(plan.island, 0))
                if self.not_before.setdefault(wanted, time.monotonic() + delay) <= time.monotonic():
                    self._start_child(plan, state, wanted)

    def _rendezvous_is_taken(self, state: RunState) -> bool:
        """Whether the first node's old torchrun still holds the port, because its ranks are still saving."""
        island = state.spec.trainer.name
        first = state.placements[island][0]
        if first == self.node:
            return False
        beat = read_heartbeat(self.run, first, state.agents[first])
        worker = beat[0].workers.get(island) if beat else None
        return bool(worker and worker.pids and worker.incarnation != state.incarnations[island])

    def _listen(self, state: RunState) -> None:
        """Measure how long the watched node has been silent, on our own clock."""
        self.silence = {}
        peer = watched_node(state, self.node)
        if not peer:
            return
        beat = read_heartbeat(self.run, peer, state.agents[peer])
        sign_of_life = (peer, state.agents[peer], beat[0].counter if beat else None)
        now = time.monotonic()
        if sign_of_life != self.heard[0] or now - self.last_beat > _OWN_STALL_S:
            self.heard = (sign_of_life, now)
        self.silence = {peer: now - self.heard[1]}

    def _beat(self, exited: bool = False) -> None:
        started = time.monotonic()
        for child in self.children.values():
            child.ship_log()
        if exited:
            self._mask_files_left()
        if self.journal.state.agents.get(self.node) in (None, self.assignment.launch):  # or the key is a newer agent's
            workers = {island: child.report() for island, child in self.children.items()}
            outage = self.outages.report(workers_wait=started - self._worker_waited_at < _OWN_STALL_S)
            heartbeat = Heartbeat(
                launch=self.assignment.launch, counter=self.beats + 1, workers=workers, exited=exited, outage=outage
            )
            self.run.store.put_transient(self.run.heartbeat_key(self.node), heartbeat.encode())
        self.beats += 1
        self.last_beat = started

    def _mask_files_left(self) -> None:
        """Mask the secrets in the files that stay on the node: what the workers were given, and what they printed."""
        with contextlib.suppress(OSError):
            mask_file(run_folder() / FILE)
            for child in self.children.values():
                child.log.mask()

    def _end_children(self) -> None:
        # Workers leave by themselves once they see the end, and a signal would fill their logs with noise.
        deadline = time.monotonic() + (GRACE_S if self.journal.state.end else 0)
        while time.monotonic() < deadline and any(child.is_running for child in self.children.values()):
            time.sleep(0.05)
        self._kill_children()


def main() -> None:
    try:
        Agent(Assignment.load()).serve()
    except YetoError as error:
        log.error("giving up, with every worker ended: %s", error)  # starting again would meet the same store
