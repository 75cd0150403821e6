"""Which of a checkpoint's tensors fill each of a model's parameters, by transformers' own rules for its names."""

import copy
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from transformers import core_model_loading
from transformers.conversion_mapping import get_model_conversion_mapping

from yeto.errors import BadInput, some
from yeto.families import family_of
from yeto.families.base import EXPERT_TENSOR
from yeto.modeling.arrays import to_torch
from yeto.modeling.moe.experts import expert_matrices, is_experts
from yeto.quant.files.weights import Weight

_CHUNK_ELEMENTS = 1 << 22
_OUTPUT_PROJECTIONS = ("down_proj.weight", "w2.weight", "w2_weight")


class Binding(NamedTuple):
    weights: list[Weight]
    """Laid end to end, these are the tensor, unless it is converted."""
    aliases: list[str]
    """Other names under which the checkpoint stores a tied tensor."""
    convert: Callable[[], torch.Tensor] | None = None
    """Reads the whole tensor, where transformers cuts or reorders what is stored."""

    def read_into(self, target: torch.Tensor, start: int = 0) -> None:
        """Fill `target` with the tensor's elements from `start` on. Unless it is converted, no others are read."""
        flat = target.view(-1)
        if self.convert:
            flat.copy_(self.convert().reshape(-1)[start : start + len(flat)])
            return
        for weight, offset in self.offsets():
            first = max(start, offset)
            last = min(start + len(flat), offset + weight.elements)
            for at in range(first, last, _CHUNK_ELEMENTS):
                stop = min(at + _CHUNK_ELEMENTS, last)
                flat[at - start : stop - start] = to_torch(weight.read_elements(at - offset, stop - offset))

    def offsets(self) -> list[tuple[Weight, int]]:
        starts = itertools.accumulate((weight.elements for weight in self.weights), initial=0)
        return list(zip(self.weights, starts, strict=False))


def stored_form(model: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Some of a model's tensors, as `save_pretrained` would write them."""
    stored: dict[str, torch.Tensor] = core_model_loading.revert_weight_conversion(model, tensors)
    return stored


def saved_names(model: Any, name: str, tensor: torch.Tensor) -> list[str]:
    """Experts are named one by one, as `model_weights` has them, even where they are stored fused."""
    try:
        saved = list(stored_form(model, {name: torch.empty(tensor.shape, device="meta")}))
    except (ValueError, KeyError, IndexError, RuntimeError):  # it is stored as a part of another tensor
        return [name]
    owner, _, matrix = name.rpartition(".")
    if len(saved) == 1 and matrix.endswith("_proj") and is_experts(model.get_submodule(owner)):
        parts = matrix.removesuffix("_proj").split("_")
        return [f"{owner}.{expert}.{part}_proj.weight" for expert in range(len(tensor)) for part in parts]
    return saved


def _tied_names(tensors: Mapping[str, torch.Tensor]) -> list[list[str]]:
    names = defaultdict(list)
    for name, tensor in tensors.items():
        names[id(tensor)].append(name)
    return list(names.values())


class _Binder:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._tensors = model.state_dict(keep_vars=True)
        transforms = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in transforms if isinstance(rule, core_model_loading.WeightRenaming)]
        self._converters = [rule for rule in transforms if isinstance(rule, core_model_loading.WeightConverter)]
        self._fused_output = family_of(model.config.to_dict()).fused[1]
        self.bindings: dict[str, Binding] = {}
        self.shapes: dict[str, torch.Size] = {}
        """Of the converted tensors."""

    def _target(self, name: str) -> tuple[str, str | None]:
        """A stored tensor's name in the model, and the pattern of the converter that it goes through."""
        prefix = self._model.base_model_prefix
        rename = core_model_loading.rename_source_key
        target, pattern = rename(name, self._renamings, self._converters, prefix, self._tensors)
        return (name, None) if target not in self._tensors and name in self._tensors else (target, pattern)

    def add(self, weights: Mapping[str, Weight]) -> None:
        blocks: dict[str, list[Weight]] = defaultdict(list)
        others: list[Weight] = []
        for name, weight in weights.items():
            match = EXPERT_TENSOR.fullmatch(name)
            (blocks[match["block"]] if match else others).append(weight)
        for block, experts in blocks.items():
            if not self._add_experts(block, experts):
                others += experts

        converted: dict[str, list[tuple[str, Weight]]] = defaultdict(list)
        for weight in others:
            target, pattern = self._target(weight.name)
            if pattern:
                converted[target].append((pattern, weight))
            else:
                self.bindings[target] = Binding([weight], [])
        for target, sources in converted.items():
            if target in self._tensors:
                self._add_converted(target, sources)

    def _add_experts(self, block: str, weights: list[Weight]) -> bool:
        """False if the model has no fused experts there."""
        spellings = (weights[0].name, weights[0].stored.name, f"{block}experts.down_proj", block + self._fused_output)
        targets = (self._target(spelling)[0] for spelling in spellings)
        owner = next((target.rpartition(".")[0] for target in targets if target in self._tensors), None)
        if owner is None or not is_experts(self._model.get_submodule(owner)):
            return False

        def place(weight: Weight) -> tuple[int, str]:
            """The gate's name sorts before the up projection's."""
            expert, projection = weight.name.removeprefix(f"{block}experts.").split(".", 1)
            return int(expert), projection

        ordered = sorted(weights, key=place)
        first, second = expert_matrices(self._model.get_submodule(owner))
        for name, is_output in ((first, False), (second, True)):
            parts = [weight for weight in ordered if weight.name.endswith(_OUTPUT_PROJECTIONS) == is_output]
            if parts:
                self.bindings[f"{owner}.{name}"] = Binding(parts, [])
        return True

    def _add_converted(self, target: str, sources: list[tuple[str, Weight]]) -> None:
        converter = next(rule for rule in self._converters if sources[0][0] in rule.source_patterns)
        sources.sort(key=lambda source: core_model_loading.dot_natural_key(source[1].name))
        sources.sort(key=lambda source: converter.source_patterns.index(source[0]))
        weights = [weight for _, weight in sources]
        if all(type(step) is core_model_loading.Concatenate and step.dim == 0 for step in converter.operations):
            self.bindings[target] = Binding(weights, [])
            return

        def convert(read: Callable[[Weight], torch.Tensor]) -> dict[str, torch.Tensor]:
            fresh = copy.deepcopy(converter)
            for pattern, weight in sources:
                fresh.add_tensor(target, weight.name, pattern, read(weight))
            results = fresh.convert(target, model=self._model, config=self._model.config)
            return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}

        def read_one(name: str) -> torch.Tensor:
            return convert(lambda weight: to_torch(weight.read_elements(0, weight.elements)).view(weight.shape))[name]

        for name, result in convert(lambda weight: torch.empty(weight.shape, device="meta")).items():
            self.bindings[name] = Binding(weights, [], functools.partial(read_one, name))
            self.shapes[name] = result.shape


def bind(model: Any, weights: Mapping[str, Weight]) -> dict[str, Binding]:
    """The tensors that fill each parameter. Every one must be found, whole, or it would be served as noise."""
    binder = _Binder(model)
    binder.add(weights)
    folder = next(iter(weights.values())).stored.path.parent
    tensors = model.state_dict(keep_vars=True)
    bindings = {}
    for tied in _tied_names(tensors):
        tensor = tensors[tied[0]]
        present = [name for name in tied if name in binder.bindings]
        if not (present and _fits(binder.bindings[present[0]], binder.shapes.get(present[0]), tensor)):
            expected = saved_names(model, tied[0], tensor)
            stored = {weight.stored.name for weight in weights.values()}
            missing = [name for name in expected if name not in weights and name not in stored]
            if not present or (missing and len(missing) < len(expected)):
                raise BadInput(f"{folder}: lacks {some(missing or expected)}. Save the whole model.")
            first = binder.bindings[present[0]].weights[0]
            raise BadInput(
                f"{folder}: {first.name} is {list(first.shape)}, which does not fit the "
                f"{list(tensor.shape)} that config.json describes. Take both from the same model."
            )
        aliases = [binder.bindings[name].weights[0].name for name in present[1:]]
        bindings[tied[0]] = binder.bindings[present[0]]._replace(aliases=aliases)
    return bindings


def _fits(binding: Binding, converted_shape: torch.Size | None, tensor: torch.Tensor) -> bool:
    if converted_shape is not None:
        return converted_shape == tensor.shape
    elements = sum(weight.elements for weight in binding.weights)
    return elements == tensor.numel() and binding.weights[0].shape[-1:] == tensor.shape[-1:]
