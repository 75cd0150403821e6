"""A small run as a release stored it, which every later release must still open.

`python -m tools.stored_run ARCHIVE` makes one with this checkout. Do that when a stored format gets a new version,
and never replace an archive that `tests/released/` already holds.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.cli import write_job
from tests.support.models import save_tiny
from tools.runs import ROOT, YETO

FORMAT_1 = ROOT / "tests/released/run-format-1.tar.gz"
INVENTORY = """\
store: file://store
defaults: {{ssh: local, family: cpu, host_memory_gib: 4, work_dir: "{work_dir}"}}
nodes:
  - {{name: t, role: trainer, cards: {trainer_cards}}}
  - {{name: s0, role: sampler}}
"""
REPORTS = {
    "metrics": ["metrics"],
    "validation": ["metrics", "--validation"],
    "samples": ["samples", "--step", "4"],
    "status": ["status"],
}
"""What the release printed of its own run is kept beside it, as `printed/NAME.json`."""


def unpack(folder: Path, archive: Path = FORMAT_1) -> Path:
    """Unpack the run into `folder`, with an inventory of one trainer rank on this machine."""
    shutil.unpack_archive(archive, folder)
    (folder / "nodes.yaml").write_text(INVENTORY.format(work_dir=folder / "work", trainer_cards=1))
    return folder


def _yeto_rl(site: Path, *arguments: str) -> bytes:
    return subprocess.check_output([*YETO, "rl", *arguments, "--node-inventory", "nodes.yaml"], cwd=site)


def make(site: Path) -> None:
    """Train a tiny MoE on two ranks, with two release formats, deltas, validation and checkpoints."""
    save_tiny("qwen3_moe", site / "model")
    write_job(
        site,
        "model",
        steps=5,  # a resume must replay the step after the last checkpoint
        checkpoint={"every": 2},
        release={"also": "bf16", "full_every": 3},
        validation={"hold_out": 4, "every": 4},
    )
    (site / "nodes.yaml").write_text(INVENTORY.format(work_dir=site / "work", trainer_cards=2))
    _yeto_rl(site, "launch", "--run", "released")
    (site / "printed").mkdir()
    for name, (command, *options) in REPORTS.items():
        (site / f"printed/{name}.json").write_bytes(_yeto_rl(site, command, "released", *options, "--json"))
    _yeto_rl(site, "export", "released", "printed/export")
    shutil.rmtree(site / "work")
    (site / "nodes.yaml").unlink()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="yeto-") as temporary:
        make(Path(temporary))
        shutil.make_archive(sys.argv[1].removesuffix(".tar.gz"), "gztar", temporary)
