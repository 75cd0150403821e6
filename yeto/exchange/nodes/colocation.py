"""Which side may use a node's cards under `role: both`. Each leaves a mark, and then looks for the other's.

A mark lies in its worker's own folder, which the agent removes only once all of that worker's processes are gone. So
the mark of a killed worker lasts for as long as its memory may.
"""

from yeto.exchange.nodes.assignment import island_folder, run_folder

_TRAINER_MARK = "wants-cards"
_SAMPLER_MARK = "holds-cards"


def _is_marked(name: str) -> bool:
    return any(run_folder().glob(f"incarnation-*/{name}*"))


def clear_marks() -> None:
    """For an agent none of whose workers is alive."""
    for name in (_TRAINER_MARK, _SAMPLER_MARK):
        for mark in run_folder().glob(f"incarnation-*/{name}*"):
            mark.unlink(missing_ok=True)


class TrainerClaim:
    """One rank's. The trainer has the right of way, so its mark stays while it waits."""

    def __init__(self, incarnation: int, rank: int) -> None:
        self._mark = island_folder(incarnation) / f"{_TRAINER_MARK}-{rank}"

    def try_to_take(self) -> bool:
        self._mark.touch()
        return not _is_marked(_SAMPLER_MARK)

    def give_back(self) -> None:
        self._mark.unlink(missing_ok=True)


class SamplerClaim:
    def __init__(self, incarnation: int) -> None:
        self._mark = island_folder(incarnation) / _SAMPLER_MARK

    @property
    def is_contested(self) -> bool:
        return _is_marked(_TRAINER_MARK)

    def try_to_take(self) -> bool:
        if self.is_contested:
            return False
        self._mark.touch()
        if self.is_contested:
            self.give_back()
            return False
        return True

    def give_back(self) -> None:
        self._mark.unlink(missing_ok=True)
