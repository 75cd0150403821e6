"""Brings what an earlier yeto stored up to today's form. Nothing is rewritten in the store.

To change a stored record, raise `records.FORMAT_VERSION` and add a step to RECORD_STEPS. To add, rename or remove a
job key, raise JOB_VERSION and add a step to JOB_STEPS that gives older jobs their old behaviour.
"""

import re
from collections.abc import Callable
from typing import Any

Fields = dict[str, Any]
Migration = Callable[[Fields], Fields]


def _as_in_version_1(job: Fields) -> Fields:
    return job | {
        "trainer": {"expert_parallel": 1, **job.get("trainer", {})},
        "rollout": {"reward_memory_gib": 0, **job.get("rollout", {})},
        "faults": {"hold_s": 300, **job.get("faults", {})},
    }


def _as_in_version_2(job: Fields) -> Fields:
    return {
        "trust_remote_code": False,
        **job,
        "trainer": {"replay_routing": False, **job.get("trainer", {})},
        "rollout": {"reward_outage_s": 0, **job.get("rollout", {})},
    }


def _as_in_version_3(job: Fields) -> Fields:
    return job | {"validation": {"bf16": False, **job.get("validation", {})}}


def _as_in_version_4(job: Fields) -> Fields:
    return job | {"trainer": {"backend": "fsdp", **job.get("trainer", {})}}


def _as_in_version_5(job: Fields) -> Fields:
    return job | {"validation": job.get("validation", {}) | {"bf16": False}}


JOB_VERSION = 6

JOB_STEPS: dict[int, Migration] = {
    1: _as_in_version_1,
    2: _as_in_version_2,
    3: _as_in_version_3,
    4: _as_in_version_4,
    5: _as_in_version_5,
}
"""By the version that the step starts from."""

RECORD_STEPS: dict[tuple[str, int], Migration] = {}
"""By the record's class name and the version that the step starts from. A record without a step did not change."""


def source_runs_in(job: Fields) -> Fields:
    """For a launch that does not list the runs which its job named. Their fetched folders' names tell."""
    sources = {}
    for key in ("model", "teacher"):
        match = re.search(r"/yeto/exports/([^/]+)-(\d+)-([0-9a-f]{12})$", str(job.get(key)))
        if match:
            sources[key] = {"run": match[1], "step": int(match[2]), "digest": match[3], "masters": True}
    return sources


def migrate_job(job: Fields, version: int) -> Fields:
    for older in range(version, JOB_VERSION):
        job = JOB_STEPS[older](job)
    return job


def migrate_record(kind: str, fields: Fields, target: int) -> Fields:
    for older in range(fields["format_version"], target):
        if (kind, older) in RECORD_STEPS:
            fields = RECORD_STEPS[kind, older](fields)
    return fields | {"format_version": target}
