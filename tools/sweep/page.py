"""The manual's tables of models."""

import re
from collections import defaultdict

import transformers

from tools.runs import ROOT
from tools.sweep.configs import is_decoder_only
from tools.sweep.proving import Outcome

PAGE = ROOT / "docs/models.md"
_START = "<!-- sweep -->"


def _abilities(outcome: Outcome) -> tuple[str, ...]:
    off = outcome.architecture.off
    rows = "packed, with shared prompts"
    if "shared_prompts" in off:
        rows = "one sequence" if "packing" in off else "packed"
    decoding = next((way for way in ("batched", "cached") if f"{way}_decoding" not in off), "uncached")
    experts = ""
    if outcome.architecture.experts is not None:
        modes = {"expert_parallel": "parallel", "routing_replay": "replayed"}
        experts = ", ".join(word for mode, word in modes.items() if mode not in off) or "neither"
    formats = ", ".join(scheme.upper() for scheme in ("w4a8", "w8a8") if scheme not in off) or "none"
    return rows, decoding, experts, formats


def _named(outcomes: list[Outcome]) -> str:
    return ", ".join(f"`{outcome.model_type}`" for outcome in outcomes)


def _share(outcomes: list[Outcome]) -> str:
    right = sum(not outcome.architecture.refusal for outcome in outcomes)
    return f"{right} of {len(outcomes)} ({right / len(outcomes):.0%})"


def page_with(outcomes: list[Outcome]) -> str:
    """The page, with its generated part renewed."""
    right = defaultdict(list)
    refused = defaultdict(list)
    for outcome in outcomes:
        if outcome.architecture.refusal:
            refused[re.sub(r"\s+", " ", outcome.architecture.refusal).replace("|", "/")].append(outcome)
        else:
            right[_abilities(outcome)].append(outcome)
    decoders = [outcome for outcome in outcomes if is_decoder_only(outcome.model_type)]
    groups = sorted(right.items(), key=lambda group: (bool(group[0][2]), -len(group[1]), group[0]))
    lines = [
        f"With transformers {transformers.__version__}, {_share(decoders)} decoder-only architectures are right. With "
        f"the encoders and the halves of encoder-decoders that it also lists, {_share(outcomes)} are.",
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
