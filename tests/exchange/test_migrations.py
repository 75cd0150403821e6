"""What earlier and later versions of yeto stored."""

import json
from pathlib import Path

import pytest

from tests.support.runs import a_group, a_launch
from tools import interfaces
from yeto.exchange import records
from yeto.exchange.journal import migrations
from yeto.exchange.journal.entries import Damaged, JournalRecord, Released
from yeto.exchange.journal.state import RunState
from yeto.exchange.records import Malformed, NewerFormat, decode
from yeto.exchange.samples import Group


def stored_launch():
    return json.loads(JournalRecord(nonce="n", time=0, entry=a_launch()).encode())


def read(record):
    return decode(JournalRecord, json.dumps(record).encode(), "journal/0").entry


def test_a_newer_job_is_refused_by_its_version_or_its_key():
    record = stored_launch()
    record["entry"]["job"]["trainer"]["novelty"] = 1
    with pytest.raises(NewerFormat, match=r"journal/0 was written by yeto 0\..* trainer\.novelty.* Upgrade yeto"):
        read(record)
    record["entry"]["job_version"] = migrations.JOB_VERSION + 1
    with pytest.raises(NewerFormat, match=f"has version {migrations.JOB_VERSION + 1}"):
        read(record)


def test_a_damaged_job_is_not_taken_for_a_newer_one():
    record = stored_launch()
    record["entry"]["job"]["steps"] = "many"
    with pytest.raises(Malformed, match="steps"):
        read(record)


def test_an_older_job_goes_through_each_step(monkeypatch):
    record = stored_launch()
    del record["entry"]["job_version"]
    record["entry"]["job"]["old_name"] = 7

    def rename(job):
        job = dict(job)
        job["seed"] = job.pop("old_name")
        return job

    monkeypatch.setitem(migrations.JOB_STEPS, migrations.JOB_VERSION, rename)
    monkeypatch.setattr(migrations, "JOB_VERSION", migrations.JOB_VERSION + 1)
    launch = read(record)
    assert (launch.job.seed, launch.job_version) == (7, migrations.JOB_VERSION)


def test_an_older_record_goes_through_its_step(monkeypatch):
    stored = a_group(prompt=3).encode()
    monkeypatch.setattr(records, "FORMAT_VERSION", 3)
    monkeypatch.setitem(migrations.RECORD_STEPS, ("Group", 2), lambda fields: fields | {"row": fields["prompt"] + 1})
    group = decode(Group, stored, "key")
    assert (group.row, group.format_version) == (4, 3)


def test_the_job_version_has_risen_if_the_keys_have_changed():
    first_release = json.loads((Path(__file__).parents[1] / "released/interfaces-a53d65d.json").read_text())
    assert (interfaces.config_keys()["job"] != first_release["config"]["job"]) == (migrations.JOB_VERSION > 1)


def test_damage_to_a_format_that_is_no_longer_served_asks_for_no_release():
    both = a_launch().model_copy(update={"formats": ["w4a8", "w8a8"]})
    state = RunState().after(both).after(Released(format="w8a8", step=0, key="k"))
    state = state.after(Damaged(format="w8a8", key="k", cause="noise"))
    assert state.needs_full_release
    assert state.after(both).needs_full_release
    assert not state.after(a_launch()).needs_full_release
    assert not state.model_copy(update={"launch": a_launch()}).needs_full_release  # as in an older run's snapshot
