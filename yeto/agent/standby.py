"""A trainer that has done its slow imports, and waits to replace one that dies."""

import os
import subprocess
import uuid
from pathlib import Path

from yeto.exchange.nodes.assignment import (
    INCARNATION_VARIABLE,
    ISLAND_VARIABLE,
    PROMOTION_FILE,
    STANDBY_PREFIX,
    WorkerPlan,
    run_folder,
    with_packages,
)

LOG_FILE = "worker.log"


def start_worker(plan: WorkerPlan, argv: list[str], folder: Path, mark: str) -> subprocess.Popen[bytes]:
    marks = {ISLAND_VARIABLE: plan.island, INCARNATION_VARIABLE: mark, "PYTHONUNBUFFERED": "1"}
    folder.mkdir()
    with (folder / LOG_FILE).open("ab") as log:
        env = with_packages(plan.packages, os.environ | plan.env | marks)
        return subprocess.Popen(argv, env=env, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def can_stand_by(plan: WorkerPlan) -> bool:
    """Whether a trainer can wait in reserve. Across nodes, torchrun's rendezvous depends on which are left."""
    return "yeto.trainer" in plan.argv and "--nnodes=1" in plan.argv


class Standby:
    def __init__(self, plan: WorkerPlan) -> None:
        self.mark = STANDBY_PREFIX + uuid.uuid4().hex
        self._folder = run_folder() / self.mark
        self.process = start_worker(plan, plan.filled(incarnation=self.mark), self._folder, self.mark)

    def promote(self, folder: Path, incarnation: int) -> None:
        """Make the standby the trainer. Its log stays open, and its ranks' current folder follows the new name."""
        self._folder.rename(folder)
        (folder / f"{PROMOTION_FILE}.new").write_text(str(incarnation))
        (folder / f"{PROMOTION_FILE}.new").rename(folder / PROMOTION_FILE)
