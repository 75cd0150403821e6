"""Which step is the best, and that pruning spares it."""

from tests.support.runs import a_launch, open_run
from yeto.exchange.best import best_step, protected_releases
from yeto.exchange.entries import Released, Validated
from yeto.exchange.releases.manifest import release_name
from yeto.exchange.state import RunState
from yeto.exchange.validations import Findings, write_findings


def test_the_best_step_weighs_sources_by_their_rows_and_is_kept_with_those_still_to_be_scored(tmp_path):
    run = open_run(tmp_path, "r")
    state = RunState().after(a_launch(["a"], validation={"hold_out": 4, "every": 1}, checkpoint={"best": True}))
    # By the sum of the rewards of 9 rows and of 1. Step 2 would win if each source counted alike.
    for step, (many, few) in enumerate([(1, 0), (6, 0), (4, 1), (6, 0), (2, 0), (9, 1)]):
        run.store.put(f"{run.stream('bf16')}/{release_name(step, 1)}/RELEASE.json", b"")
        state = state.after(Released(format="w4a8", step=step, key="k"))
        [part] = state.validations
        if step < 5:
            sums = {"many": {"rows": 9, "reward": many}, "few": {"rows": 1, "reward": few}}
            write_findings(run, Findings(part=part, release=step, sums=sums))
            state = state.after(Validated(part=part))
    assert best_step(run, state.spec) == 3
    assert protected_releases(run, state, "bf16") == {release_name(3, 1), release_name(5, 1)}
