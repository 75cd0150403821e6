"""Whether a teacher can score the student's micro-batches, on the student's ranks."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from yeto.config.job import Job
from yeto.config.nodes import Inventory
from yeto.errors import BadInput
from yeto.exchange.proofs import Proof
from yeto.families import has_experts, modes_off, trains_packed
from yeto.plan.formats import require_trainable
from yeto.plan.proving import prove_model, proven_config
from yeto.quant.checkpoint import read_config
from yeto.tasks.vocabulary import require_same_vocabulary


@dataclass(frozen=True)
class Teacher:
    config: dict[str, Any]
    proof: Proof


def _shares_prompts(config: dict[str, Any]) -> bool:
    return trains_packed(config) and "shared_prompts" not in modes_off(config)


def prove_teacher(job: Job, student: Path, student_config: dict[str, Any], folder: Path, cache: Path) -> Teacher:
    assert job.teacher
    require_same_vocabulary(student, folder, job.teacher)
    as_model = job.model_copy(update={"model": job.teacher})
    stored_config = read_config(folder)
    proof = prove_model(as_model, stored_config, folder, cache)
    if proof is None:
        raise BadInput(f"{job.teacher}: counting a teacher needs torch and transformers. Install yeto's `train` extra.")
    config = proven_config(as_model, stored_config, proof)
    if any(can(student_config) and not can(config) for can in (trains_packed, _shares_prompts)):
        raise BadInput(f"{job.teacher}: cannot take the packed rows that {job.model} trains on. Use another teacher.")
    return Teacher(config, proof)


def require_teacher_fits_layout(job: Job, teacher: Teacher, inventory: Inventory) -> None:
    """`job` has the plan's choices."""
    assert job.teacher
    layout = {"train_layers": None, "freeze_vision": True, "replay_routing": None}
    settings = job.trainer.model_copy(update=layout | ({} if has_experts(teacher.config) else {"expert_parallel": 1}))
    no_release = job.release.model_copy(update={"also": ()})
    as_model = job.model_copy(update={"model": job.teacher, "trainer": settings, "release": no_release})
    require_trainable(as_model, teacher.config, inventory)
