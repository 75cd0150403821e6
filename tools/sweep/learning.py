"""An architecture's entry in the table, from its classes and from the names under which transformers saves it."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import torch

from yeto.families.base import EXPERT_TENSOR, USUAL_PROJECTIONS
from yeto.families.table import Architecture
from yeto.model_check import tiny_config
from yeto.model_check.tiny import load_reference
from yeto.modeling.adapters import adapt_to_packed_rows
from yeto.modeling.moe.experts import expert_matrices, expert_modules, routed_blocks
from yeto.modeling.structure.meta_model import build_empty
from yeto.modeling.structure.parts import decoder_layers
from yeto.modeling.structure.tensor_map import stored_form
from yeto.quant.files.checkpoint import read_config

_READ_BY_YETO = re.compile(
    r"(moe_|shared_expert_)?intermediate_size|(hidden|vocab)_size|num_(hidden_layers|attention_heads|key_value_heads)"
    r"|(v_|qk_nope_|qk_rope_)?head_dim|kv_lora_rank|(use_)?sliding_window|max_position_embeddings|tie_word_embeddings"
    r"|num_(local_)?experts(_per_tok)?|n_(routed|shared)_experts|first_k_dense_replace|attn_logit_softcapping"
    r"|index_(topk|n_heads|head_dim|kpool)|linear_(num_\w*heads|(value_)?head_dim)|hc_mult|swiglu_limit"
)
_EXPERT_KEYS = {
    "num_experts": (tiny_config.EXPERTS, "experts"),
    "num_experts_per_tok": (tiny_config.EXPERTS_PER_TOKEN, "per_tok|top_?k(?!_group)|moe_k"),
}
_FEED_FORWARD = re.compile("MLP|Mlp|FeedForward|FFN|Intermediate")


def _below_layer(name: str) -> str:
    return re.sub(r"^.*?\.\d+\.", "", name)


def _aliases(text_config: Any, has_experts: bool) -> dict[str, str]:
    aliases = {usual: own for usual, own in text_config.attribute_map.items() if _READ_BY_YETO.fullmatch(usual)}
    settings = text_config.to_dict()
    for usual, (tiny_value, pattern) in _EXPERT_KEYS.items() if has_experts else ():
        own = [key for key, value in settings.items() if value == tiny_value and re.search(pattern, key)]
        if own and usual not in own:
            aliases.setdefault(usual, own[0])
    return aliases


def _defaults(text_config: Any, aliases: dict[str, str]) -> dict[str, Any]:
    return {
        field.name: field.default
        for field in dataclasses.fields(text_config)
        if isinstance(field.default, int | float)
        and (_READ_BY_YETO.fullmatch(field.name) or field.name in aliases.values())
    }


def _linears(module: Any) -> list[Any]:
    return [child for child in module.children() if isinstance(child, torch.nn.Linear) and child.out_features > 1]


class _Learner:
    def __init__(self, folder: Path) -> None:
        self.saved = load_reference(folder)
        """As transformers has it."""
        self.model = build_empty(read_config(folder), torch.float32, packed=False)
        self.layers = decoder_layers(self.model)
        self.names = {module: name for name, module in self.model.named_modules()}
        self.tensors = self.saved.state_dict()

    def stored(self, *names: str) -> dict[str, torch.Tensor]:
        return stored_form(self.saved, {name: self.tensors[name] for name in names})

    def stored_linears(self, linears: list[Any]) -> list[str]:
        """Those that a checkpoint holds as matrices with a row for each output."""
        stored = self.stored(*(f"{self.names[linear]}.weight" for linear in linears))
        return [_below_layer(name).removesuffix(".weight") for name in stored if name.endswith(".weight")]

    def is_stored_as_it_is(self, name: str) -> bool:
        """Or transposed, which its shape shows."""
        stored = next(iter(self.stored(name).values()))
        return stored.equal(self.tensors[name]) or stored.equal(self.tensors[name].mT)

    def modules(self) -> list[Any]:
        return [module for layer in self.layers for module in layer.modules()]

    def feed_forward(self) -> list[str]:
        routing = {module for router, _ in routed_blocks(self.model) for module in router.modules()}
        norms = [module for module in self.modules() if type(module).__name__.endswith("Norm")]
        excluded = routing | {inner for norm in norms for inner in norm.modules()}
        names = []
        for module in self.modules():
            linears = [linear for linear in _linears(module) if linear not in excluded]
            widens = {linear.out_features for linear in linears} & {linear.in_features for linear in linears}
            has_own_block = any(_FEED_FORWARD.search(type(child).__name__) for child in module.children())
            is_inline = module in self.layers and len(linears) == len(widens) == 2 and not has_own_block
            if linears and (is_inline or _FEED_FORWARD.search(type(module).__name__)):
                names += self.stored_linears(linears)
        return sorted(set(names))

    def attention(self) -> list[str]:
        """Engines want latent, sparse and linear attention in BF16."""
        names = []
        for module in self.modules():
            if "Attention" not in type(module).__name__ or not _linears(module):
                continue
            has_convolution = any(isinstance(inner, torch.nn.Conv1d) for inner in module.modules())
            if has_convolution or hasattr(module, "kv_lora_rank") or len(_linears(module)) > 4:
                return []
            names += self.stored_linears(_linears(module))
        return sorted(set(names))

    def experts(self) -> dict[str, Any] | None:
        modules = [experts for layer in self.layers for experts in expert_modules(layer)]
        if not modules:
            return None
        experts = modules[0]
        first, second = (list(self.stored(f"{self.names[experts]}.{name}")) for name in expert_matrices(experts))
        block, _, output_name = _below_layer(second[0]).partition(".")
        if block == "experts":  # they stand in the layer itself
            block, output_name = "", f"experts.{output_name}"
        entry: dict[str, Any] = {"block": block}
        if getattr(experts, "has_bias", False):
            entry["has_biases"] = True
        matches = [EXPERT_TENSOR.fullmatch(name) for name in (*first, *second)]
        if all(matches):
            entry["projections"] = list(dict.fromkeys(match["projection"] for match in matches if match))
        elif self.is_stored_as_it_is(f"{self.names[experts]}.{expert_matrices(experts)[0]}"):
            entry["fused"] = [_below_layer(first[0]).removeprefix(f"{block}."), output_name]
            entry["projections"] = list(USUAL_PROJECTIONS[0 if experts.has_gate else 1 :])
            entry["transposed"] = getattr(self.saved.get_submodule(self.names[experts]), "is_transposed", False)
        for router, _ in routed_blocks(self.model)[:1]:
            if hasattr(router, "weight"):
                [name] = self.stored(f"{self.names[router]}.weight")
                entry["router"] = _below_layer(name).removeprefix(f"{block}.")
        return entry

    def head(self) -> str:
        head = self.model.get_output_embeddings()
        if head is None:
            return Architecture.head
        return ".".join(next(iter(self.stored(f"{self.names[head]}.weight"))).split(".")[-2:])


def learn(folder: Path) -> Architecture:
    """From a tiny checkpoint. The model check's results are still to be added."""
    learner = _Learner(folder)
    text_config = learner.model.config.get_text_config()
    experts = learner.experts()
    aliases = _aliases(text_config, experts is not None)
    return Architecture(
        defaults=_defaults(text_config, aliases),
        aliases=aliases,
        head=learner.head(),
        feed_forward=learner.feed_forward(),
        attention=learner.attention(),
        experts=experts,
        norms_queries_and_keys=any(hasattr(module, "q_norm") for module in learner.modules()),
        has_adapter=adapt_to_packed_rows(learner.model),
    )
