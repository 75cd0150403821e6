"""A folder of fixed AWQ factors: llm-compressor's `recipe.yaml`, and a vector for each module in `awq-scales/`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from yeto.config.files.document import Document, Place, load_mapping
from yeto.errors import BadInput, quoted
from yeto.families import family_of, is_router
from yeto.quant.awq_groups import NotFoldable, Smoothing, SmoothingRules
from yeto.quant.files.tensor_file import Array, read_header
from yeto.quant.files.weights import Fold, Weight

RECIPE = "recipe.yaml"
SCALES = "awq-scales"
FOLDED_KEY = "yeto_awq_folded"
"""Set in the config of a checkpoint that holds folded factors, so that it is never folded twice."""
_FORMAT_VERSION = 1


def matches(target: str, module: str) -> bool:
    """A target as compressed-tensors and llm-compressor write them: `re:PATTERN`, or a module's name."""
    return re.match(target[3:], module) is not None if target.startswith("re:") else target == module


def is_target(target: object) -> bool:
    try:
        matches(target, "")  # type: ignore[arg-type]
    except (re.error, AttributeError, RecursionError):
        return False
    return True


@dataclass(frozen=True)
class _Mapping:
    smooth: str
    balance: list[str]
    where: str


def _find_mappings(document: Document, value: Any, place: Place) -> Iterator[_Mapping]:
    if isinstance(value, dict) and "smooth_layer" in value:
        where = f"{document.source}:{document.line(place)}"
        balance = value.get("balance_layers") or []
        balance = balance if isinstance(balance, list) else [balance]
        for target in (value["smooth_layer"], *balance):
            if not is_target(target):
                raise BadInput(f"{where}: {quoted(target)} is neither a module's name nor a valid `re:` pattern.")
        yield _Mapping(value["smooth_layer"], balance, where)
    elif isinstance(value, dict | list):
        children = value.items() if isinstance(value, dict) else enumerate(value)
        for key, inner in children:
            yield from _find_mappings(document, inner, (*place, key))


def _read_mappings(folder: Path) -> list[_Mapping]:
    document = load_mapping(folder / RECIPE)
    document.refuse_if_faulty()
    if document.root.get("yeto_format_version", str(_FORMAT_VERSION)) != str(_FORMAT_VERSION):
        raise BadInput(f"{folder / RECIPE}: was written by a newer yeto. Upgrade to read it.")
    mappings = list(_find_mappings(document, document.root, ()))
    if not mappings:
        raise BadInput(f"{folder / RECIPE}: has no mapping with `smooth_layer`. `yeto quant calibrate` writes one.")
    return mappings


def read_factors(folder: Path) -> dict[str, Array]:
    factors: dict[str, Array] = {}
    for file in sorted((folder / SCALES).glob("*.safetensors")):
        for tensor in read_header(file):
            module = tensor.name.removesuffix(".weight")
            if module in factors or tensor.elements > 1 << 24:
                raise BadInput(f"{file}: {module} is given twice, or is no vector of factors. Keep one vector.")
            factors[module] = tensor.read(0, tensor.elements).astype(np.float64)
            if not (np.isfinite(factors[module]).all() and (factors[module] > 0).all()):
                raise BadInput(f"{file}: the factors of {module} must be finite and positive. Calibrate again.")
    if not factors:
        raise BadInput(
            f"{folder / SCALES}: holds no factors in a safetensors file. `yeto quant calibrate` writes them."
        )
    return factors


def _check_balance(mapping: _Mapping, module: str, smoothing: Smoothing, rules: SmoothingRules) -> None:
    """Readers that the recipe leaves out get the factor anyway. One that it adds would change the function."""
    layer = module[: re.search(r"layers\.\d+\.", module).end()]  # type: ignore[union-attr]
    for target in mapping.balance:
        if any(matches(target, name.removesuffix(".weight")) for name in smoothing.readers):
            continue
        for name in rules.layers[layer]:
            if name.endswith(".weight") and matches(target, layer + name.removesuffix(".weight")):
                raise NotFoldable(f"{layer}{name}, which the mapping balances, does not read its output")


def fold_factors(folder: Path, config: dict[str, Any], weights: dict[str, Weight]) -> dict[str, Weight]:
    """`weights`, reading as if the folder's factors were folded in."""
    if config.get(FOLDED_KEY):
        raise BadInput("The source holds AWQ factors already, as its config.json says. Convert it without more.")
    mappings = _read_mappings(folder)
    rules = SmoothingRules(config, weights)
    folded = dict(weights)
    for module, factors in read_factors(folder).items():
        matching = [mapping for mapping in mappings if matches(mapping.smooth, module)]
        if not matching:
            raise BadInput(
                f"{folder / RECIPE}: no mapping smooths {module}, which has factors. Add one, or remove them."
            )
        try:
            smoothing = rules.at(module)
            for mapping in matching:
                _check_balance(mapping, module, smoothing, rules)
        except NotFoldable as reason:
            raise BadInput(
                f"{matching[0].where}: smoothing {module} would change the model's function: {reason}. "
                "Remove that mapping and its factors."
            ) from None
        width = weights[smoothing.divided[0]].shape[0]
        if len(factors) != width:
            raise BadInput(
                f"{folder / SCALES}: {module} has {len(factors)} factors for {width} channels. Calibrate on this model."
            )
        for name in smoothing.divided:
            offset = smoothing.offset if name.endswith(".weight") else 0.0
            folded[name] = replace(folded[name], fold=replace(folded[name].fold or Fold(), rows=factors, offset=offset))
        for name in smoothing.readers:
            # A router is stored in F32, so its product need not lose bits.
            dtype = "F32" if is_router(family_of(config), name) else folded[name].dtype
            folded[name] = replace(
                folded[name], dtype=dtype, fold=replace(folded[name].fold or Fold(), columns=factors)
            )
    return folded


def write_factors(folder: Path, factors: dict[str, Array], rules: SmoothingRules) -> None:
    from safetensors.numpy import save_file

    def pattern(name: str) -> str:
        return "re:" + re.sub(r"\\\.\d+\\\.", r"\\.\\d+\\.", re.escape(name.removesuffix(".weight"))) + "$"

    balance: dict[str, set[str]] = {}
    for module in factors:
        balance.setdefault(pattern(module), set()).update(map(pattern, rules.at(module).readers))
    mappings = [{"smooth_layer": smooth, "balance_layers": sorted(readers)} for smooth, readers in balance.items()]
    recipe = {
        "yeto_format_version": _FORMAT_VERSION,
        "awq_stage": {"awq_modifiers": {"AWQModifier": {"mappings": mappings}}},
    }
    (folder / SCALES).mkdir(parents=True, exist_ok=True)
    save_file(
        {module: vector.astype(np.float32) for module, vector in factors.items()},
        folder / SCALES / "factors.safetensors",
    )
    (folder / RECIPE).write_text(yaml.safe_dump(recipe, sort_keys=False))
