"""What a user can do once something that a run cannot make again is gone."""

from yeto.exchange.journal.state import RunState
from yeto.exchange.run import Run


def ways_on(run: Run, state: RunState, *, whole_checkpoint: int | None = None) -> str:
    """`whole_checkpoint` is a step, or 0 if none is whole. By default the newest is taken to be."""
    step = state.saved_step if whole_checkpoint is None else whole_checkpoint
    ways = ["copy it back from a backup, and launch again"]
    if step:
        ways.append(f"go back to a checkpoint: yeto rl launch --run NEW --from {run.name}:{step}")
    if state.releases:
        ways.append(f"keep the weights, and train a new run on them: yeto rl export {run.name} DIR")
    else:
        ways.append("start anew under another --run name")
    return "The ways on:\n" + "\n".join(f"  - {way}" for way in ways)
