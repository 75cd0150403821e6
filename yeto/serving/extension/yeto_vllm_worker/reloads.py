"""Reloads a worker's weights, and makes the workers' part of the reload check.

With data parallelism only the first engine's results come back, so every fault is raised.
"""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

from .checkpoint import NamedTensors, altered, read_units
from .nz_layout import CopiesAsStored, is_packed
from .tensors import keeping_addresses, kernels_of, refuse, weight_digests


def own_folder(worker: Any) -> Path:
    return Path(worker.vllm_config.model_config.model)


def _reload(worker: Any, tensors: NamedTensors) -> None:
    from vllm.config import set_current_vllm_config

    model = worker.model_runner.get_model()
    if not hasattr(worker, "yeto_captured_kernels"):
        # Before 0.34 a reload builds them anew, and would free the scratch and strides that captured graphs use.
        worker.yeto_captured_kernels = kernels_of(model)
    copying = CopiesAsStored() if any(map(is_packed, model.parameters())) else nullcontext()
    # Ascend's worker does not set the current config itself, and its quantized experts ask for it.
    with keeping_addresses(model), set_current_vllm_config(worker.vllm_config), copying:
        worker.reload_weights(weights_iterator=tensors)
        _repack_tied_head(model)


def _repack_tied_head(model: Any) -> None:
    """Pack a tied head again on a CPU. No tensor is loaded into it, so vLLM would keep its old packed copy."""
    for name, module in model.named_modules():
        if name.endswith("lm_head") and hasattr(module, "cpu_linear") and module.weight.numel():
            module.quant_method.process_weights_after_loading(module)


def load(worker: Any, units: list[str] | None) -> None:
    _reload(worker, read_units(own_folder(worker), units))


def load_altered(worker: Any) -> dict[str, int]:
    """Load every tensor altered, and require that all that derive from them change. Returns the digests before."""
    model = worker.model_runner.get_model()
    cold = weight_digests(model)
    _reload(worker, ((name, altered(tensor)) for name, tensor in read_units(own_folder(worker), None)))
    digests = weight_digests(model)
    refuse("A reload left these as they were", [name for name in cold if digests.get(name) == cold[name]])
    return cold


def load_true(worker: Any, cold: dict[str, int]) -> None:
    """Load the true files again, and require the `cold` start's digests."""
    load(worker, None)
    digests = weight_digests(worker.model_runner.get_model())
    refuse(
        "After a reload these differ from a cold start's", [name for name in cold if digests.get(name) != cold[name]]
    )
