"""The model check as a part of a plan."""

from pathlib import Path
from typing import Any

from yeto.config.job import Job
from yeto.config.nodes import Inventory
from yeto.errors import BadInput
from yeto.exchange.models.model_checks import ModelCheck, read_model_check
from yeto.families import model_type
from yeto.quant.files.checkpoint import read_json_object
from yeto.serving.engines import kind_of


def require_trust(job: Job, folder: Path) -> None:
    """Refuse a tokenizer that is nothing but its own code, unless that is trusted.

    The model check finds such a model.
    """
    settings = folder / "tokenizer_config.json"
    if job.trust_remote_code or (folder / "tokenizer.json").exists() or not settings.exists():
        return
    if read_json_object(settings).get("auto_map"):
        raise BadInput(
            f"{settings}: the tokenizer needs the code that comes with the model. Read that code, and then set "
            "`trust_remote_code: true` in the job."
        )


def check_model(job: Job, config: dict[str, Any], folder: Path, cache: Path) -> ModelCheck | None:
    """Run the model check, or read it from the cache. None without the `train` extra."""
    require_trust(job, folder)
    try:
        return read_model_check(config, cache, folder if job.trust_remote_code else None)
    except BadInput as error:
        raise BadInput(f"{job.model}: {error}") from None


def checked_config(job: Job, config: dict[str, Any], model_check: ModelCheck) -> dict[str, Any]:
    """The config with the model check's findings. A model that failed is refused."""
    if model_check.refusal:
        raise BadInput(
            f"{job.model}: yeto cannot train this {model_type(config)} model with transformers "
            f"{model_check.transformers}: {model_check.refusal}. Use another model."
        )
    return model_check.findings.added_to(config)


def model_check_notes(model_check: ModelCheck | None, inventory: Inventory) -> list[str]:
    if model_check is None:
        return []
    with_built_in_engine = any(kind_of(island).comes_with_yeto for island in inventory.samplers)
    notes = model_check.findings.notes(with_built_in_engine=with_built_in_engine)
    return [model_check.warning, *notes] if model_check.warning else notes
