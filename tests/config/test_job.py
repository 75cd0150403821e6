import pytest

from yeto.config.job_file import load_job
from yeto.errors import BadInput


@pytest.fixture
def path(tmp_path):
    (tmp_path / "job.yaml").write_text(
        "model: org/name\ndata: rows.jsonl\nreward: mine.py:score\nOptimizer:\n  lr: 1e-5\n"
    )
    return tmp_path / "job.yaml"


def test_paths_are_relative_to_the_file(path):
    job = load_job(path)
    assert (job.model, job.data, job.reward) == (
        "org/name",
        f"{path.parent}/rows.jsonl",
        f"{path.parent}/mine.py:score",
    )


def test_overrides_reach_nested_keys_and_keep_text_as_typed(path, monkeypatch, tmp_path_factory):
    monkeypatch.chdir(here := tmp_path_factory.mktemp("here"))
    job = load_job(path, ["optimizer.betas=[0.5, 0.6]", "trainer.match_grid=false", "data=a #1: b.csv"])
    assert (job.optimizer.lr, job.optimizer.betas, job.trainer.match_grid) == (1e-5, (0.5, 0.6), False)
    assert job.data == f"{here}/a #1: b.csv"


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("optimizer.lrr=1", "--set: optimizer.lrr: unknown key. Did you mean 'lr'?"),
        ("lr=1", "Did you mean 'optimizer.lr'?"),
        ("steps=0", "--set: steps: '0'"),
        ("optimizer.lr=nan", "optimizer.lr: 'nan'"),
        ("steps.inner=1", "--set: steps"),
        ("steps", "write KEY=VALUE"),
        ("model=null", "model: is required"),
    ],
)
def test_a_bad_override_is_named(path, override, expected):
    with pytest.raises(BadInput) as refusal:
        load_job(path, [override])
    assert expected in str(refusal.value)
