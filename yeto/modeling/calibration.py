"""AWQ factors: channels with large activations get a finer grid, by as much as lowers the error on sample text."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from yeto.errors import BadInput
from yeto.families import Scheme
from yeto.modeling.arrays import to_numpy, to_torch
from yeto.modeling.devices import Device
from yeto.modeling.evaluation import token_windows
from yeto.modeling.quantized.activations import round_activations
from yeto.modeling.quantized.grid import dequantize
from yeto.modeling.quantized.served_model import ServedModel
from yeto.modeling.structure.meta_model import owner_of
from yeto.modeling.structure.tensor_map import bind
from yeto.quant.awq import FOLDED_KEY, write_factors
from yeto.quant.awq_groups import NotFoldable, SmoothingRules
from yeto.quant.files.weights import Weight
from yeto.quant.grid import WEIGHT_BITS, activation_bits
from yeto.quant.hubs.download import locate
from yeto.quant.native.kernel import quantize_rows
from yeto.quant.source import Source

_EXPONENTS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.65, 0.8)
"""A factor is a channel's activation to one of these powers. 0 is no smoothing."""
_KEPT_TOKENS = 128
_MIN_TOKENS = 16


@dataclass(frozen=True)
class Calibration:
    modules: int
    tokens: int


class _Inputs:
    """What one linear was given: each channel's energy over all tokens, and an even sample of the tokens."""

    def __init__(self) -> None:
        self.count = 0
        self.energy: Any = 0.0
        self.sample = torch.empty(0)
        self._draws = torch.empty(0)

    def add(self, rows: torch.Tensor, randomness: torch.Generator) -> None:
        self.count += len(rows)
        self.energy = self.energy + rows.float().square().sum(0)
        draws = torch.cat([self._draws, torch.rand(len(rows), generator=randomness)])
        self._draws, kept = draws.topk(min(_KEPT_TOKENS, len(draws)))
        self.sample = torch.cat([self.sample.to(rows.dtype), rows])[kept]


def _observe(folder: Path, source: Source, quantized: set[str], windows: list[torch.Tensor]) -> dict[str, _Inputs]:
    """The inputs of each quantized linear. An expert sees only the tokens that are routed to it."""
    model = ServedModel(folder, Device.of("cpu"), packed=False).model
    seen: dict[str, _Inputs] = defaultdict(_Inputs)
    randomness = torch.Generator().manual_seed(0)

    def watch_linear(name: str) -> Callable[[Any, Any], None]:
        return lambda _, inputs: seen[name].add(inputs[0].flatten(0, -2), randomness)

    def watch_experts(prefix: str) -> Callable[[Any, Any], None]:
        def watch(experts: Any, inputs: Any) -> None:
            for expert in inputs[1].unique().tolist():
                rows = inputs[0][(inputs[1] == expert).any(-1)]
                seen[f"{prefix}.{expert}.gate_proj.weight"].add(rows, randomness)
                seen[f"{prefix}.{expert}.up_proj.weight"] = seen[f"{prefix}.{expert}.gate_proj.weight"]
                seen[f"{prefix}.{expert}.down_proj.weight"].add(
                    experts._apply_gate(rows @ experts.gate_up_proj[expert].T), randomness
                )

        return watch

    for name, binding in bind(model, source.weights).items():
        first = binding.weights[0].name
        if first in quantized and not name.endswith(".down_proj"):
            hook = watch_experts(first.rsplit(".", 3)[0]) if name.endswith(".gate_up_proj") else watch_linear(first)
            owner_of(model, name).register_forward_pre_hook(hook)
    for window in windows:
        model(input_ids=window, use_cache=False, logits_to_keep=1)
    return dict(seen)


def _best_factors(readers: list[tuple[Weight, _Inputs]], bits: int) -> torch.Tensor | None:
    """By the squared error of the readers' outputs, with weights and activations both rounded."""
    size = (
        torch.stack([inputs.energy for _, inputs in readers]).sum(0) / sum(inputs.count for _, inputs in readers)
    ).sqrt()
    size = size.clamp(min=float(size.mean()) * 1e-2 + 1e-12)
    candidates = [(size / size.log().mean().exp()) ** exponent for exponent in _EXPONENTS]
    errors = torch.zeros(len(candidates))
    for weight, inputs in readers:
        matrix = to_torch(weight.read(0, weight.rows)).float()
        sample = inputs.sample.float()
        wanted = sample @ matrix.T
        for at, factors in enumerate(candidates):
            codes, scales = quantize_rows(to_numpy((matrix * factors).bfloat16()), bits)
            served = dequantize(to_torch(codes), to_torch(scales), torch.float32, bits)
            got = round_activations(sample / factors, activation_bits(bits)) @ served.T
            errors[at] += (got - wanted).square().sum() * inputs.count / len(sample)
    best = int(errors.argmin())
    return candidates[best] if best else None


@torch.no_grad()
def calibrate(
    source: str | Path,
    destination: str | Path,
    texts: Sequence[str],
    *,
    tokens: int = 8192,
    scheme: Scheme = "w4a8",
    progress: Callable[[str], None] = lambda _: None,
) -> Calibration:
    """Write a folder for `requant --awq`. It runs the whole model in memory, on the CPU."""
    folder = locate(source)
    target = Path(destination)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise BadInput(f"{target}: is not empty. Name a new or empty folder.")
    opened = Source.open(folder)
    rules = SmoothingRules(opened.config, opened.weights)
    if opened.config.get(FOLDED_KEY) or rules.family.norm_offset is None:
        raise BadInput(
            f"{folder}: is smoothed already, or is of a family that yeto cannot fold into. "
            "Calibrate on a listed base model."
        )
    quantized = {output.name for output in opened.quantized_layout(scheme).outputs if output.holds == "codes"}
    windows = token_windows(folder, texts, tokens)
    progress(f"Running the model on {sum(window.numel() for window in windows):,} tokens.")
    seen = _observe(folder, opened, quantized, windows)
    factors = {}
    for number, (layer, names) in enumerate(rules.layers.items(), 1):
        progress(f"Searching layer {number} of {len(rules.layers)}.")
        for module in (
            layer + name.removesuffix(".weight") for name in names if name.endswith(("norm.weight", "_proj.weight"))
        ):
            try:
                readers = [(opened.weights[name], seen[name]) for name in rules.at(module).readers if name in seen]
            except NotFoldable:
                continue
            if sum(inputs.count for _, inputs in readers) < _MIN_TOKENS:
                continue
            best = _best_factors(readers, WEIGHT_BITS[scheme])
            if best is not None:
                factors[module] = to_numpy(best)
    if not factors:
        raise BadInput("No smoothing lowers the error on this text. Give more text, or convert without --awq.")
    write_factors(target, factors, rules)
    return Calibration(len(factors), sum(window.numel() for window in windows))
