"""The trainer's side of `role: both`. Every rank must make the same calls."""

import time
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from yeto.exchange.nodes.assignment import WorkerContext
from yeto.exchange.nodes.colocation import TrainerClaim
from yeto.modeling.devices import Device
from yeto.modeling.parked_model import Parking
from yeto.trainer.backends.base import ScoringModel

_POLL_S = 0.02


def _on_all_ranks(holds: bool) -> bool:
    """By the hosts alone."""
    exceptions = torch.tensor(int(not holds))
    dist.all_reduce(exceptions)
    return not exceptions.item()


class TrainerColocation:
    """In a run without `role: both`, it does nothing."""

    def __init__(self, context: WorkerContext, device: Device, report_progress: Callable[[], object]) -> None:
        spec = context.journal.state.spec
        self._takes_turns = spec.takes_turns
        self._has_cards = not spec.takes_turns
        self._progress = context.progress
        self._report_progress = report_progress
        self._parking = Parking(device)
        self._claim = None
        if spec.sampler_beside_trainer(context.assignment.node):
            self._claim = TrainerClaim(context.journal.incarnation, dist.get_rank())

    def take(self) -> float | None:
        """Returns the seconds that it took, if the cards were the samplers'. A slow sampler answers for itself."""
        if self._has_cards:
            return None
        started = time.monotonic()
        while not _on_all_ranks(not self._claim or self._claim.try_to_take()):
            self._say("its cards")
            self._report_progress()
            time.sleep(_POLL_S)
        self._say(None)
        self._parking.restore()
        self._has_cards = True
        return time.monotonic() - started

    def _say(self, waiting_for: str | None) -> None:
        if not dist.get_rank():
            self._progress.update(waiting_for=waiting_for)

    def give_back(self, models: Sequence[ScoringModel]) -> None:
        if not self._takes_turns or not self._has_cards:
            return
        if self._claim:
            self._parking.park([model.resident() for model in models])
        _on_all_ranks(True)  # a replica may span nodes
        self._has_cards = False
        if self._claim:
            self._claim.give_back()
