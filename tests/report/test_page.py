"""The report in a real browser, and the other ways out for a run's figures."""

import os
import re
import subprocess

import pytest

from tests.conftest import need
from tests.support.cli import yeto, yeto_json
from tests.support.histories import write_history
from yeto.exchange.journal.entries import End
from yeto.exchange.journal.journal import Journal

HOSTILE = "</script><script>document.title='pwned'</script><img src=x onerror=\"document.title='pwned'\">\x1b[2J"


@pytest.fixture
def where(tmp_path, tiny):
    for name, settings in (("first", {"text": HOSTILE, "sampler": "<b>bold</b>"}), ("second", {})):
        Journal(write_history(tmp_path / "store", tiny("llama"), name, **settings)).end(End(state="finished"), 0)
    return ["--store", f"file://{tmp_path}/store"]


def test_the_report_draws_offline_and_a_models_script_stays_text(where, tmp_path):
    yeto("rl", "report", "first", "second", "-o", tmp_path / "report.html", *where)
    quiet = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
        "--disable-component-update --disable-sync"
    )
    browser = [
        need("chromium"),
        *quiet.split(),
        *["--no-sandbox"] * (os.geteuid() == 0),
        f"--user-data-dir={tmp_path}/profile",
    ]
    page = subprocess.run(
        [*browser, "--dump-dom", (tmp_path / "report.html").as_uri()], capture_output=True, text=True, check=True
    ).stdout
    shown = page[: page.index("<script>")]
    assert "<title>first, second</title>" in shown
    assert "&lt;script&gt;document.title" in shown
    assert "<img src=x" not in shown
    charts = shown.split('js-plotly-plot"')[1:]
    assert len(charts) == 7
    assert len(re.findall(r'class="js-line"', charts[0])) >= 2
    assert "first: &lt;b&gt;bold&lt;/b&gt;</text>" in charts[-1]


def test_list_samples_and_verls_pairs(where):
    assert [(each["run"], each["state"], each["step"]) for each in yeto_json("rl", "list", *where)] == [
        ("second", "finished", 6),
        ("first", "finished", 6),
    ]
    shown = yeto("rl", "samples", "first", "--worst", 1, *where).stdout
    assert "\x1b" not in shown
    assert "\\x1b[2J" in shown
    assert "reward 0, advantage -0.71" in shown
    assert re.search(
        r"(?m)^step:6 - .*response_length/mean:1 - .*timing_s/step:2\b",
        yeto("rl", "metrics", "first", "--verl", *where).stdout,
    )


def test_metrics_reach_tensorboard_and_wandb(where, tmp_path):
    offline = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_DIR": str(tmp_path),
        "HOME": str(tmp_path),
    }
    yeto("rl", "track", "second", "--tensorboard", tmp_path / "events", "--wandb", "tests", *where, env=offline)
    assert next(tmp_path.glob("events/second/events.*")).read_bytes().count(b"reward/mean") == 6
    assert next(tmp_path.glob("wandb/offline-*/*.wandb")).read_bytes().count(b"reward/mean") >= 6
