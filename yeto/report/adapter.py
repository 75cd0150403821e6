"""A LoRA run's factors as an adapter that peft loads. They come from a checkpoint."""

import json
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors
from safetensors.numpy import save_file

from yeto.errors import BadInput, YetoError, some
from yeto.exchange.checkpoints import LORA_A, LORA_B, checkpoint_store, folder_of, read_index
from yeto.exchange.entries import Checkpointed
from yeto.exchange.journal import Journal
from yeto.exchange.records import Malformed
from yeto.quant.digest import content_digest
from yeto.quant.tensor_file import Array
from yeto.report.export import chosen_step, require_empty
from yeto.report.gains import Gain, gains


@dataclass(frozen=True)
class AdapterExport:
    step: int
    trained_steps: int
    base_model: str
    parameters: int
    gains: list[Gain]
    format: str = "lora"


def _read_factors(journal: Journal, checkpoint: Checkpointed, scratch: Path) -> dict[str, Array]:
    run = journal.run
    store = checkpoint_store(run, journal.state.spec.job)
    chunks: dict[str, list[tuple[int, Array]]] = defaultdict(list)
    for file in read_index(store, run, checkpoint).files:
        key = f"{folder_of(run, checkpoint)}/{file.name}"
        path = scratch / "fetched"
        if not store.download(key, path) or content_digest(path) != file.digest:
            raise Malformed(key, "is missing, or does not match its digest.")
        with safetensors.safe_open(path, "np") as opened:
            for name, (first_row, _) in file.chunks.items():
                if name.endswith((LORA_A, LORA_B)):
                    chunks[name].append((first_row, opened.get_tensor(name).copy()))
        path.unlink()
    return {
        name: np.concatenate([rows for _, rows in sorted(parts, key=lambda part: part[0])])
        for name, parts in chunks.items()
    }


def _in_pefts_form(factors: dict[str, Array], rank: int) -> tuple[dict[str, Array], list[str], list[str]]:
    """The tensors, the linears, and the experts' parameters."""
    names = [name.removesuffix(LORA_A) for name in factors if name.endswith(LORA_A)]
    tensors = {}
    for name in names:
        module, _, parameter = name.rpartition(".")
        a = factors[name + LORA_A]
        b = factors[name + LORA_B]
        if parameter != "weight":
            b = b.reshape(len(a) // rank, -1, rank).transpose(1, 2, 0).reshape(-1, len(a))  # [out, rank x experts]
            if parameter != "down_proj" and f"{module}.down_proj" in names:  # peft wraps the module once for each
                module += ".base_layer"
        tensors[f"base_model.model.{module}.lora_A.weight"] = a
        tensors[f"base_model.model.{module}.lora_B.weight"] = np.ascontiguousarray(b)
    linears = [name.removesuffix(".weight") for name in names if name.endswith(".weight")]
    return tensors, linears, [name for name in names if not name.endswith(".weight")]


def export_adapter(journal: Journal, destination: Path, step: int | str | None) -> AdapterExport:
    run = journal.run
    state = journal.look_for_gaps()
    job = state.spec.job
    if not job.lora:
        raise BadInput(f"The run {run.name} trained without `lora`, and has no adapter. Leave out --adapter.")
    if job.release.awq:
        raise BadInput(f"The factors of {run.name} belong to weights with AWQ factors folded in. Leave out --adapter.")
    kept = {checkpoint.step: checkpoint for checkpoint in state.checkpoints}
    number = max(kept, default=None) if step is None else chosen_step(run, state, step)
    if number is None or number not in kept:
        raise BadInput(
            f"An adapter comes from a checkpoint, and {run.name} keeps those of step {some(kept, 8) or 'none yet'}. "
            "Name one of those, or leave out --adapter."
        )
    require_empty(destination)
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".yeto-export-", dir=destination.parent) as scratch:
        try:
            factors = _read_factors(journal, kept[number], Path(scratch))
        except Malformed as damage:
            raise YetoError(f"{damage} Export another --step, or leave out --adapter.") from None
        tensors, linears, experts = _in_pefts_form(factors, job.lora.rank)
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": job.model,
            "r": job.lora.rank,
            "lora_alpha": job.lora.alpha,
            "target_modules": linears,
            **({"target_parameters": experts} if experts else {}),
        }
        folder = Path(scratch, "adapter")
        folder.mkdir()
        (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
        (folder / "adapter_model.safetensors").chmod((folder / "adapter_config.json").stat().st_mode)
        folder.replace(destination)
    parameters = sum(tensor.size for tensor in tensors.values())
    return AdapterExport(
        number, state.trained_steps, job.model, parameters, gains(run, state.spec, number, [state.spec.judged_format])
    )
