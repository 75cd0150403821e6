"""The manual's tables of models."""

from collections import defaultdict

import transformers

from tools.runs import ROOT
from tools.sweep.configs import is_decoder_only
from yeto.families.table import Architecture

PAGE = ROOT / "docs/models.md"
_START = "<!-- sweep -->"


def _abilities(architecture: Architecture) -> tuple[str, ...]:
    off = architecture.off
    rows = "packed, with shared prompts"
    if "shared_prompts" in off:
        rows = "one sequence" if "packing" in off else "packed"
    decoding = next((way for way in ("batched", "cached") if f"{way}_decoding" not in off), "uncached")
    experts = ""
    if architecture.experts is not None:
        modes = {"expert_parallel": "parallel", "routing_replay": "replayed"}
        experts = ", ".join(word for mode, word in modes.items() if mode not in off) or "neither"
    formats = ", ".join(scheme.upper() for scheme in ("w4a8", "w8a8") if scheme not in off) or "none"
    return rows, decoding, experts, formats


def _named(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _share(entries: dict[str, Architecture]) -> str:
    right = sum(not architecture.refusal for architecture in entries.values())
    return f"{right} of {len(entries)} ({right / len(entries):.0%})"


def page_with(entries: dict[str, Architecture]) -> str:
    """The page, with its generated part renewed."""
    right = defaultdict(list)
    refused = defaultdict(list)
    for name, architecture in entries.items():
        if architecture.refusal:
            reason = architecture.refusal.partition(" (")[0]  # without the exception, which the sweep's output has
            refused[reason].append(name)
        else:
            right[_abilities(architecture)].append(name)
    decoders = {name: entry for name, entry in entries.items() if is_decoder_only(name)}
    groups = sorted(right.items(), key=lambda group: (bool(group[0][2]), -len(group[1]), group[0]))
    lines = [
        f"With transformers {transformers.__version__}, {_share(decoders)} decoder-only architectures are right. With "
        f"the encoders and the halves of encoder-decoders that it also lists, {_share(entries)} are.",
        "",
        "| A trainer's pass | Built-in engine | Experts | Quantized formats | `model_type` |",
        "|---|---|---|---|---|",
        *(f"| {' | '.join(abilities)} | {_named(group)} |" for abilities, group in groups),
        "",
        "| Refused | Because |",
        "|---|---|",
        *(f"| {_named(group)} | {reason} |" for reason, group in refused.items()),
    ]
    return PAGE.read_text().partition(_START)[0] + "\n".join([_START, *lines]) + "\n"
