"""A LoRA run's factors as an adapter that peft loads. They come from a checkpoint."""

import json
import statistics
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from safetensors.numpy import save_file

from yeto.config.sections.trainer import LoraConfig
from yeto.errors import BadInput, YetoError, some
from yeto.exchange.checkpoints import CRITIC, INDEX, LORA_A, LORA_B, checkpoint_store, folder_of, read_index
from yeto.exchange.journal.journal import Journal
from yeto.exchange.journal.launch import Checkpointed
from yeto.exchange.models.model_checks import AdapterForm, without_numbers
from yeto.exchange.records import Malformed
from yeto.exchange.releases.manifest import Stream
from yeto.exchange.run import Run
from yeto.quant.files.digest import content_digest
from yeto.quant.files.tensor_file import Array
from yeto.report.export import chosen_step, export_release, kept_steps, require_empty
from yeto.report.gains import Gain, gains


@dataclass(frozen=True)
class PolicyGap:
    """How far the plain base with the adapter is from the policy, which is their sum rounded to a grid."""

    step: int
    """At which the trainer scored both. It is the nearest to the adapter's that the store still has."""
    tokens: int
    mean: float
    """Of the absolute difference between the two log-probs of a token, in nats."""
    largest: float


@dataclass(frozen=True)
class AdapterExport:
    step: int
    trained_steps: int
    base_model: str
    parameters: int
    gains: list[Gain]
    grid: str | None
    reproduces_policy: bool
    policy_gap: PolicyGap | None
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
                if name.endswith((LORA_A, LORA_B)) and not name.startswith(CRITIC):
                    chunks[name].append((first_row, opened.get_tensor(name).copy()))
        path.unlink()
    return {
        name: np.concatenate([rows for _, rows in sorted(parts, key=lambda part: part[0])])
        for name, parts in chunks.items()
    }


def _pefts_factors(a: Array, b: Array, rank: int, *, transposed: bool) -> tuple[Array, Array]:
    """From a checkpoint's A and B to peft's [experts x rank, in] and [out, rank x experts]. A linear is one expert."""
    experts = len(a) // rank
    a = a.reshape(experts, rank, -1)
    b = b.reshape(experts, -1, rank)
    if transposed:
        a, b = b.transpose(0, 2, 1), a.transpose(0, 2, 1)
    pefts_a = a.reshape(experts * rank, -1)
    pefts_b = b.transpose(1, 2, 0).reshape(-1, rank * experts)
    return np.ascontiguousarray(pefts_a), np.ascontiguousarray(pefts_b)


def write_adapter(
    folder: Path, factors: dict[str, Array], lora: LoraConfig, form: AdapterForm, base_model: str
) -> None:
    """`factors` are named and shaped as a checkpoint has them."""
    names = [name.removesuffix(LORA_A) for name in factors if name.endswith(LORA_A)]
    tensors = {}
    for name in names:
        module, _, parameter = name.rpartition(".")
        if parameter not in ("weight", "down_proj") and f"{module}.down_proj" in names:
            module += ".base_layer"  # peft wraps the experts once for each of their two parameters
        transposed = without_numbers(name) in form.transposed
        a, b = _pefts_factors(factors[name + LORA_A], factors[name + LORA_B], lora.rank, transposed=transposed)
        tensors[f"base_model.model.{module}.lora_A.weight"] = a
        tensors[f"base_model.model.{module}.lora_B.weight"] = b

    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": [name.removesuffix(".weight") for name in names if name.endswith(".weight")],
    }
    experts = [name for name in names if not name.endswith(".weight")]
    if experts:
        config["target_parameters"] = experts
    if any(name.endswith(".weight") for name in form.transposed):
        config["fan_in_fan_out"] = True
    if form.model_class:  # the causal class would leave out the towers, and name the layers differently
        config["task_type"] = None
        config["auto_mapping"] = {"base_model_class": form.model_class, "parent_library": "transformers"}
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    (folder / "adapter_model.safetensors").chmod((folder / "adapter_config.json").stat().st_mode)


def _find_checkpoint(journal: Journal, step: int | str | None) -> Checkpointed:
    run = journal.run
    state = journal.state
    kept = {checkpoint.step: checkpoint for checkpoint in state.checkpoints}
    number = max(kept, default=None) if step is None else chosen_step(run, state, step)
    if number == 0:
        raise BadInput(f"Step 0 of {run.name} is its base model, which has no adapter. Name a later --step.")
    if number not in kept and state.spec.keeps_best_adapter:  # the best one outlasts those that a resume may use
        store = checkpoint_store(run, state.spec.job)
        entries = (record.entry for record in journal.history(range(state.entries)))
        for entry in entries:
            if isinstance(entry, Checkpointed) and store.size(f"{folder_of(run, entry)}/{INDEX}") is not None:
                kept[entry.step] = entry
    if not kept:
        raise BadInput(
            f"An adapter comes from a checkpoint, and {run.name} has none yet. Wait, or leave out --adapter."
        )
    if number is None or number not in kept:
        raise BadInput(
            f"An adapter comes from a checkpoint, and {run.name} keeps those of step "
            f"{some(sorted(kept), 8)}. Name one of those, or leave out --adapter."
        )
    return kept[number]


def _policy_gap(journal: Journal, step: int) -> PolicyGap | None:
    """From the probes of a step's two releases: the trainer scored the same tokens off the grid and on it."""
    run = journal.run
    grid = journal.state.spec.grid
    if not grid:
        return None
    releases = {format: kept_steps(run, journal.state, format) for format in ("bf16", grid)}
    for measured in sorted(releases["bf16"].keys() & releases[grid].keys(), key=lambda kept: abs(kept - step)):
        plain, rounded = (Stream(run.store, run.stream(name)).manifest(releases[name][measured]) for name in releases)
        if plain.probe and rounded.probe and plain.probe.tokens == rounded.probe.tokens:
            gaps = [abs(one - other) for one, other in zip(plain.probe.logprobs, rounded.probe.logprobs, strict=True)]
            return PolicyGap(measured, len(gaps), statistics.fmean(gaps), max(gaps))
    return None


def _write_base(journal: Journal, folder: Path) -> bool:
    """A base that is another run's weights exists nowhere outside the store, so it goes with the adapter."""
    source = journal.state.spec.source_runs.get("model")
    if not source:
        return False
    source_journal = Journal(Run(journal.run.store, source.run), passes_damage=True)
    if not source_journal.refresh().launch:  # an earlier yeto let it be pruned
        return False
    export_release(source_journal, folder, "bf16", source.step, masters=source.masters)
    return True


def export_adapter(journal: Journal, destination: Path, step: int | str | None) -> AdapterExport:
    run = journal.run
    state = journal.look_for_gaps()
    spec = state.spec
    job = spec.job
    if not job.lora:
        raise BadInput(f"The run {run.name} trained without `lora`, and has no adapter. Leave out --adapter.")
    if job.method.scalar_head:
        raise BadInput(f"The run {run.name} trained a reward model, whose head no adapter holds. Leave out --adapter.")
    if job.release.awq:
        raise BadInput(f"The factors of {run.name} belong to weights with AWQ factors folded in. Leave out --adapter.")
    checkpoint = _find_checkpoint(journal, step)
    require_empty(destination)
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".yeto-export-", dir=destination.parent) as scratch:
        try:
            factors = _read_factors(journal, checkpoint, Path(scratch))
        except Malformed as damage:
            raise YetoError(f"{damage} Export another --step, or leave out --adapter.") from None
        folder = Path(scratch, "adapter")
        folder.mkdir()
        base_model = job.model
        if _write_base(journal, folder / "base"):
            base_model = str(destination.absolute() / "base")
        write_adapter(folder, factors, job.lora, spec.findings.adapter if spec.findings else AdapterForm(), base_model)
        folder.replace(destination)
    return AdapterExport(
        step=checkpoint.step,
        trained_steps=state.trained_steps,
        base_model=base_model,
        parameters=sum(factor.size for factor in factors.values()),
        gains=gains(run, spec, checkpoint.step, [spec.judged_format]),
        grid=spec.grid,
        reproduces_policy=spec.grid is None,
        policy_gap=_policy_gap(journal, checkpoint.step),
    )
