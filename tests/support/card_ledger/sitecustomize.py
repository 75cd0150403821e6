"""Makes a CPU run keep a ledger of who would be on the card, and kills a process at a chosen stage.

On a node's PYTHONPATH, it runs in every process. Parked tensors really lose their memory, so using one is a crash.
CARD_LEDGER names a folder: `events` and `overlaps` grow in it, and each file `kill STAGE` is used up once.
"""

import functools
import os
import signal
import sys
from pathlib import Path

LEDGER = Path(os.environ.get("CARD_LEDGER", ""))
PARENT = os.getppid()


def note(file, line):
    with (LEDGER / file).open("a") as lines:
        print(line, file=lines)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def reach(side, stage):
    note("events", f"{side} {stage}")
    for victim, pid in (("", os.getpid()), (" parent", PARENT)):
        try:
            (LEDGER / f"kill {side} {stage}{victim}").unlink()
        except FileNotFoundError:
            continue
        if pid in (os.getpid(), os.getppid()):  # an orphan's new parent is not the test's to kill
            os.kill(pid, signal.SIGKILL)


def occupy(side):
    (LEDGER / f"on-card {side} {os.getpid()}").touch()
    for holder in LEDGER.glob("on-card *"):
        _, other_side, pid = holder.name.split()
        if other_side != side and is_alive(pid):
            note("overlaps", f"the {side} came while the {other_side} {pid} was on the card")


def watch(side, owner, method, stage, *, occupies=False, vacates=False):
    original = getattr(owner, method)

    @functools.wraps(original)
    def watched(*arguments, **options):
        if occupies:
            occupy(side)
        reach(side, stage)
        result = original(*arguments, **options)
        if vacates:
            (LEDGER / f"on-card {side} {os.getpid()}").unlink()
            reach(side, "rests")
        return result

    setattr(owner, method, watched)


def watch_parking(side):
    from yeto.modeling import parked_model

    # Only a processor's own kernels hold integer weights. numpy fills them, so their storage cannot be emptied.
    parked_model._is_on_card = lambda tensor: tensor.is_floating_point()
    watch(side, parked_model.Parking, "park", "parks", vacates=True)
    watch(side, parked_model.Parking, "restore", "restores", occupies=True)


if "yeto.trainer" in sys.orig_argv and "torch.distributed.run" not in sys.orig_argv:
    from yeto.trainer import publisher, step

    watch_parking("trainer")
    watch("trainer", step.StepRunner, "run_plan", "steps")
    watch("trainer", publisher._StreamPublisher, "capture", "captures")
    watch("trainer", publisher._StreamPublisher, "publish", "publishes")
elif "yeto.engine" in sys.orig_argv:
    from yeto.engine.batch import Batch
    from yeto.modeling.quantized.served_model import ServedModel

    watch_parking("engine")
    watch("engine", ServedModel, "__init__", "starts", occupies=True)
    watch("engine", ServedModel, "reload", "reloads")
    watch("engine", Batch, "_prefill", "generates")
