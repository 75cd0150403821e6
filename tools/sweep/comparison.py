"""The trainer's gradient and releases of one architecture, against plain transformers and `requant`."""

import functools
from pathlib import Path
from typing import Any

import torch
import transformers

from tools.sweep.training import BF16_SEQUENCES, SEQUENCES, formats_of
from yeto.exchange.models.parameter_shapes import layer_of
from yeto.families import config_number, expert_count, is_vision
from yeto.model_check.checks import TOLERANCE, Disagreement, failure_of, reference_logprobs
from yeto.model_check.structure import true_settings
from yeto.modeling.devices import HOST, Device
from yeto.modeling.kernels import Kernels
from yeto.modeling.quantized.served_model import ServedModel
from yeto.modeling.structure.meta_model import auto_class
from yeto.modeling.structure.parts import decoder_layers
from yeto.quant.api import compare, requant
from yeto.quant.files.checkpoint import Checkpoint, read_config

_DEVICE = Device(HOST, torch.float32, Kernels())
_ROUNDED_TOLERANCE = 0.1
"""Of the median log-prob, where BF16 or int8 activations round, and so may route, differently."""


def require(holds: object, complaint: str) -> None:
    if not holds:
        raise Disagreement(complaint)


def _load(folder: Path, dtype: torch.dtype = torch.float32) -> Any:
    """As a user would, with nothing of yeto's."""
    loader = auto_class(transformers.AutoConfig.from_pretrained(folder))
    options = {"dtype": dtype, "attn_implementation": "eager", "experts_implementation": "eager"}
    model, report = loader.from_pretrained(folder, output_loading_info=True, **options)
    require(not report["missing_keys"] and not report["unexpected_keys"], f"{folder.name} does not load whole")
    return model.eval()


def as_transformers_has_it(model: Any, name: str, tensor: torch.Tensor) -> torch.Tensor:
    """yeto keeps all experts as [experts, out, in]."""
    owner = model.get_submodule(name.rpartition(".")[0])
    is_transposed = getattr(owner, "is_transposed", type(owner).__name__ == "Llama4TextExperts")
    return tensor.mT if is_transposed and tensor.dim() == 3 else tensor


def _gradients_of(model: Any) -> dict[str, torch.Tensor]:
    sum(reference_logprobs(model, *sequence).sum() for sequence in SEQUENCES).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


def _check_gradient(folder: Path, base: Any, gradients: dict[str, torch.Tensor]) -> None:
    """Within 0.2%. Where a deep random model magnifies rounding, within thrice transformers' own error in FP32."""
    theirs = _gradients_of(base)
    in_fp64 = functools.cache(lambda: _gradients_of(_load(folder / "base", torch.float64)))
    largest = max(gradient.norm() for gradient in theirs.values())
    for name, gradient in theirs.items():
        if name not in gradients:
            require(is_vision(name) or not gradient.any(), f"{name} is not trained")
            continue
        error = (as_transformers_has_it(base, name, gradients[name]) - gradient).norm()
        if not error <= 2e-3 * gradient.norm() + 1e-5 * largest:
            own_error = (in_fp64()[name] - gradient).norm()
            require(error <= 3 * own_error, f"the gradient of {name} is off by {error / gradient.norm():.2g}")


def _check_bf16(folder: Path, base: Any, logprobs: torch.Tensor) -> None:
    """A deep random model magnifies rounding, so the measure is transformers' own error in BF16."""

    def scored_by(model: Any) -> torch.Tensor:
        return torch.cat([reference_logprobs(model, *sequence) for sequence in BF16_SEQUENCES])

    exact = scored_by(base)
    gap = (logprobs - exact).abs().median()
    if gap > _ROUNDED_TOLERANCE:
        own_gap = (scored_by(_load(folder / "base", torch.bfloat16)) - exact).abs().median()
        require(gap <= 2 * own_gap, f"BF16 is off by {gap:.2g}, and transformers' own by {own_gap:.2g}")


def _check_export(folder: Path, base: Any, logprobs: torch.Tensor) -> Any:
    base_tensors, exported_tensors = (Checkpoint.open(folder / name).tensors for name in ("base", "bf16"))
    require(base_tensors.keys() == exported_tensors.keys(), "the export has other tensors than its base")
    exported = _load(folder / "bf16")
    theirs = reference_logprobs(exported, *SEQUENCES[0])
    require((theirs - logprobs).abs().max() <= TOLERANCE, "the export is not the trained model")
    require((theirs - reference_logprobs(base, *SEQUENCES[0])).abs().max() > TOLERANCE, "the step changed nothing")
    return exported


def _check_conversion(folder: Path, scheme: Any, exported: Any, logprobs: torch.Tensor) -> None:
    requant(folder / "bf16", folder / f"converted-{scheme}", scheme=scheme)
    require(compare(folder / scheme, folder / f"converted-{scheme}").identical, f"{scheme} is not what requant writes")
    dequantized = ServedModel(folder / scheme, _DEVICE, packed=False, int8_activations=False).model
    levels = 7.5 if scheme == "w4a8" else 127.5
    for name, parameter in dequantized.named_parameters():
        exact = exported.get_parameter(name)
        error = (as_transformers_has_it(exported, name, parameter) - exact).abs().max()
        require(error <= exact.abs().max() * (0.5 / levels + 0.01), f"{name} is more than half a step off in {scheme}")
    served = ServedModel(folder / scheme, _DEVICE, packed=False).model
    gaps = (reference_logprobs(served, *SEQUENCES[0]) - logprobs).abs()
    require(gaps.median() <= _ROUNDED_TOLERANCE, f"the engine and the trainer disagree in {scheme}")


def _check_table(folder: Path) -> None:
    """What is read from the config and the names alone, without torch."""
    config = read_config(folder)
    model = ServedModel(folder, _DEVICE, packed=False).model
    settings = true_settings(model)
    require(expert_count(config) == settings["num_experts"], "the table miscounts its experts")
    if settings["num_experts"]:
        per_token = config_number(config, "num_experts_per_tok")
        require(per_token == settings.get("num_experts_per_tok", per_token), "the table misreads its routing")
    names = {parameter: name for name, parameter in model.named_parameters()}
    last_layer = decoder_layers(model)[-1]
    numbers = {layer_of(names[parameter]) for parameter in last_layer.parameters()}
    require(settings["num_hidden_layers"] - 1 in numbers, "its layers are not found by their names")


def _verify(folder: Path) -> None:
    results = torch.load(folder / "results.pt")
    require("failure" not in results, f"the trainer failed with {results.get('failure')}")
    base = _load(folder / "base")
    _check_gradient(folder, base, results["gradients"])
    with torch.no_grad():
        _check_bf16(folder, base, results["logprobs in bf16"])
        exported = _check_export(folder, base, results["bf16"])
        for scheme in formats_of(read_config(folder / "base"))[1:]:
            _check_conversion(folder, scheme, exported, results[scheme])
    _check_table(folder / "base")


def fault_of(folder: Path) -> str | None:
    """None if everything is right."""
    return failure_of(lambda: _verify(folder))
