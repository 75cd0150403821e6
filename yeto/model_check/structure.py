"""What a model's own classes show of its structure."""

from typing import Any

from yeto.families import is_vision
from yeto.modeling.moe.experts import expert_matrices, expert_modules, routed_blocks
from yeto.modeling.structure.parts import decoder_layers


def true_settings(model: Any) -> dict[str, Any]:
    """Under the usual names, whatever its config calls them or leaves out."""
    text = model.config.get_text_config()
    settings: dict[str, Any] = {
        "num_hidden_layers": len(decoder_layers(model)),
        "num_experts": 0,
        "unpacked_attention": text._attn_implementation,
    }
    if len(getattr(text, "layer_types", None) or ()) == settings["num_hidden_layers"]:
        settings["layer_types"] = list(text.layer_types)
    in_experts = sum(parameter.numel() for experts in expert_modules(model) for parameter in experts.parameters())
    in_all = sum(parameter.numel() for name, parameter in model.named_parameters() if not is_vision(name))
    settings["parameter_counts"] = [in_experts, in_all - in_experts]
    for experts in expert_modules(model)[:1]:
        settings["num_experts"] = experts.num_experts
        settings["moe_intermediate_size"] = getattr(experts, expert_matrices(experts)[1]).shape[-1]
    for router, _ in routed_blocks(model)[:1]:
        if isinstance(getattr(router, "top_k", None), int):
            settings["num_experts_per_tok"] = router.top_k
    return settings
