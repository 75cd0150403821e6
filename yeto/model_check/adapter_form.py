"""What peft would make of an adapter for a model, found on transformers' own tiny copy of it."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from yeto.exchange.models.model_checks import AdapterForm, without_numbers
from yeto.exchange.models.parameter_shapes import layer_of, lora_names
from yeto.model_check.tiny import cause_of
from yeto.modeling.moe.experts import is_experts
from yeto.modeling.structure.meta_model import auto_class

_PEFT_REFUSES_OUT_PROJ = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
_TOKENS = range(10, 34)


def _candidates(model: Any) -> Iterator[tuple[str, Any]]:
    """The parameters that `lora` adapts by default, each with its module."""
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1 and parameter[0].numel() > 1 and layer_of(name) is not None and lora_names(name):
            yield name, model.get_submodule(name.rpartition(".")[0])


def _matrix(module: Any) -> torch.Tensor:
    """As [out, in]."""
    weight: torch.Tensor = module.weight
    return weight.T if isinstance(module, Conv1D) else weight


def _misnamed(model: Any, names: Iterable[str]) -> dict[str, str]:
    """peft puts an adapter's keys through transformers' renamings for old checkpoints, and drops those that change."""
    renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
    causes = {}
    for name in names:
        key = f"base_model.model.{name.removesuffix('.weight')}.lora_A.weight"
        renamed, _ = rename_source_key(key, renamings, [])
        if not key.endswith(renamed):
            causes[name] = "peft renames its factors as it loads them, and then passes over them"
    return causes


def _unreachable(model: Any, linears: dict[str, Any]) -> dict[str, str]:
    """The linears whose weight does more than make the module's output by a product, which is all that peft adds to."""
    causes = {}

    def bypass(name: str, module: Any, inputs: tuple[torch.Tensor, ...], output: Any) -> Any:
        """Compute the output again, with no gradient for the weight."""
        matrix = _matrix(module).detach()
        if len(inputs) == 1 and inputs[0].shape[-1] == matrix.shape[1] and torch.is_tensor(output):
            plain = torch.nn.functional.linear(inputs[0], matrix, module.bias)
            if plain.shape == output.shape and torch.allclose(plain, output, atol=1e-4):
                return plain
        causes[name] = "its module computes more than a product with it"
        return output

    for name, module in linears.items():
        module.register_forward_hook(lambda *call, name=name: bypass(name, *call))
    try:
        model(input_ids=torch.tensor([list(_TOKENS)]), use_cache=False).logits.square().sum().backward()
    except Exception as error:  # a model's code may raise anything, and a run without `lora` must not mind
        return dict.fromkeys(linears, f"transformers cannot train its tiny copy ({cause_of(error)})")
    for name, module in linears.items():
        if module.weight.grad is not None and module.weight.grad.any():
            causes.setdefault(name, "the model reads it without calling its module")
    return causes


@torch.enable_grad()
def adapter_form(model: Any) -> AdapterForm:
    """`model` has random weights, and is of no use afterwards."""
    linears = {}
    unfit = {}
    transposed = set()
    for name, module in _candidates(model):
        if type(module).__name__ == "Llama4TextExperts":  # it has [experts, in, out], and does not say so
            transposed.add(name)
        elif is_experts(module) and not name.endswith(".weight"):
            continue
        elif not isinstance(module, torch.nn.Linear | Conv1D):
            unfit[name] = "it is no linear's matrix"
        elif name.endswith(".out_proj.weight") and model.config.model_type in _PEFT_REFUSES_OUT_PROJ:
            unfit[name] = "peft refuses it in a model with Mamba's layers"
        else:
            linears[name] = module
    transposed |= {name for name, module in linears.items() if isinstance(module, Conv1D)}
    unfit |= _misnamed(model, linears)
    unfit |= _unreachable(model, linears)
    is_causal_lm = auto_class(model.config) is transformers.AutoModelForCausalLM
    return AdapterForm(
        model_class=None if is_causal_lm else type(model).__name__,
        transposed=sorted(set(map(without_numbers, transposed))),
        unfit={without_numbers(name): cause for name, cause in unfit.items()},
    )
