"""The ways of computing a model that must pass its model check before they are used."""

from typing import Literal

Mode = Literal[
    "packing",
    "shared_prompts",
    "batched_decoding",
    "cached_decoding",
    "routing_replay",
    "expert_parallel",
    "w4a8",
    "w8a8",
]
WITHOUT: dict[Mode, str] = {
    "packing": "The trainer takes one sequence in each pass",
    "shared_prompts": "The trainer computes a prompt again for each of its answers",
    "batched_decoding": "The built-in engine takes one prompt at a time",
    "cached_decoding": "The built-in engine computes the whole sequence again for each token",
    "routing_replay": "The samplers' routing is not replayed",
    "expert_parallel": "There is no expert parallelism",
    "w4a8": "There are no W4A8 releases",
    "w8a8": "There are no W8A8 or FP8 releases",
}
"""What a run does when a mode is off."""
UNPROVEN: tuple[Mode, ...] = ("packing", "shared_prompts", "batched_decoding", "cached_decoding")
"""Off for an architecture of which nothing is known."""
