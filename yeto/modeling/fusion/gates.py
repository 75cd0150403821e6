"""The gate between a feed-forward block's products. One kernel activates, multiplies, rounds, and weights experts."""

import copy
import functools
import importlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from yeto.modeling.fusion.own_forward import agree, drawn, kind_of, own_forward
from yeto.modeling.kept_tensors import note_recipe
from yeto.modeling.kernels.stretches import Function, Fuser, Stretch, Tensors, fused
from yeto.modeling.moe.experts import activate, is_experts
from yeto.modeling.quantized.activations import input_bits, note_rounded, rounded_within_stretch
from yeto.modeling.quantized.grid import grid_name

_FIRST_PRODUCTS = (("gate_proj", "up_proj"), ("gate_up_proj",))


def _swiglu_on_ascend(*halves: torch.Tensor) -> Tensors:
    joined = torch.cat(halves, dim=-1) if len(halves) > 1 else halves[0]
    return (importlib.import_module("torch_npu").npu_swiglu(joined, dim=-1),)


def _is_swiglu(gate: Function, inputs: int) -> bool:
    """A trial's values are too small to meet a clamp, so this is decided here."""
    joined = drawn(3, 16, seed=0)
    gates, values = joined.chunk(2, dim=-1)
    return agree(lambda: gate(*joined.chunk(inputs, dim=-1))[0], lambda: torch.nn.functional.silu(gates) * values)


def _gate_stretch(name: str, gate: Function, inputs: int) -> Stretch:
    return Stretch(name, gate, ascend=_swiglu_on_ascend if _is_swiglu(gate, inputs) else None)


def _given(values: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda _: values


def _mlp_stretch(mlp: Any, names: Sequence[str]) -> Stretch:
    """The block's own code, with the first products given and the last left out."""
    template = copy.deepcopy(mlp)

    def gate(*products: torch.Tensor) -> Tensors:
        replaced = {name: _given(values) for name, values in zip(names, products, strict=True)}
        return (own_forward(template, {**replaced, "down_proj": lambda inner: inner}, products[0]),)

    return _gate_stretch("gate", gate, len(names))


def _experts_stretch(experts: Any) -> Stretch:
    template = copy.deepcopy(experts)
    return _gate_stretch("experts' gate", lambda inner: (activate(template, inner),), 1)


@functools.cache
def _rounded(stretch: Stretch, bits: int) -> Stretch:
    def extend(gate: Function) -> Function:
        return lambda *products: (rounded_within_stretch(gate(*products)[0], bits),)

    return stretch.then(f"{stretch.name} to {grid_name(bits)}", extend, unrounded=stretch) if bits else stretch


@functools.cache
def _weighted(stretch: Stretch) -> Stretch:
    def extend(gate: Function) -> Function:
        return lambda inner, weights: (gate(inner)[0] * weights,)

    return stretch.then(f"{stretch.name}, weighted", extend, gradients_apart=True)


def _run(fuser: Fuser, stretch: Stretch, *inputs: torch.Tensor) -> torch.Tensor:
    outputs = fused(fuser, stretch, *inputs)
    note_recipe(outputs, functools.partial(fuser.run, stretch), *inputs)
    return outputs[0]


def _mlp_forward(mlp: Any, names: Sequence[str], stretch: Stretch, fuser: Fuser, hidden: torch.Tensor) -> Any:
    products = [getattr(mlp, name)(hidden).flatten(0, -2) for name in names]
    bits = input_bits(mlp.down_proj)
    inner = _run(fuser, _rounded(stretch, bits), *products)
    if bits:
        note_rounded(inner, inner, bits)
    return mlp.down_proj(inner.unflatten(0, hidden.shape[:-1]))


def _experts_gate(experts: Any, stretch: Stretch, fuser: Fuser, inner: torch.Tensor, weights: torch.Tensor) -> Any:
    return _run(fuser, _weighted(_rounded(stretch, input_bits(experts))), inner, weights)


def _first_products(module: Any) -> Sequence[str]:
    """The names of a gated block's first linears. Any other module has none."""
    with_parameters = {name.partition(".")[0] for name, _ in module.named_parameters()}
    is_plain = isinstance(getattr(module, "down_proj", None), torch.nn.Linear) and "forward" not in vars(module)
    return next((names for names in _FIRST_PRODUCTS if is_plain and with_parameters == {*names, "down_proj"}), ())


def _is_products_and_gate(mlp: Any, names: Sequence[str], stretch: Stretch) -> bool:
    """Whether the block does nothing before its first products or after its last, such as scaling."""
    hidden = drawn(3, 16, seed=0)
    products: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
        name: functools.partial(torch.add, drawn(3, 16, seed=seed)) for seed, name in enumerate(names, 1)
    }
    return agree(
        lambda: stretch.function(*(product(hidden) for product in products.values()))[0].cos(),
        lambda: own_forward(mlp, {**products, "down_proj": torch.cos}, hidden),
    )


def fuse_gates(layers: Sequence[Any], fuser: Fuser) -> None:
    stretches: dict[Hashable, Stretch] = {}
    for module in (module for layer in layers for module in layer.modules()):
        names = _first_products(module)
        if not names and not is_experts(module):
            continue
        kind = kind_of(module)
        if names:
            if kind not in stretches:
                stretches[kind] = _mlp_stretch(module, names)
            if _is_products_and_gate(module, names, stretches[kind]):
                module.forward = functools.partial(_mlp_forward, module, names, stretches[kind], fuser)
        elif not any(list(child.parameters()) for child in module.children()):  # a gate that learns is no pure function
            if kind not in stretches:
                stretches[kind] = _experts_stretch(module)
            module.fused_gate = functools.partial(_experts_gate, module, stretches[kind], fuser)
