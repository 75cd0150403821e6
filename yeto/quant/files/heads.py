"""A config may call the head tied to the embeddings while the files hold another one. transformers then uses that."""

from collections.abc import Mapping

import numpy as np

from yeto.families import is_vision, text_config
from yeto.families.settings import ModelConfig, architecture_of
from yeto.families.table import Architecture
from yeto.quant.files.weights import Weight

_CHUNK_ELEMENTS = 1 << 21


def with_true_ties(config: ModelConfig, weights: Mapping[str, Weight]) -> ModelConfig:
    """The config, untied if the stored head differs from the embeddings. Every engine then reads it alike."""
    if not (config.get("tie_word_embeddings") or text_config(config).get("tie_word_embeddings")):
        return config
    head_name = (architecture_of(config) or Architecture()).head
    head = next((weight for name, weight in weights.items() if f".{name}".endswith(f".{head_name}")), None)
    if head is None:
        return config
    tables = [
        weight
        for name, weight in weights.items()
        if weight.shape == head.shape and weight is not head and not is_vision(name)
    ]
    if not tables or any(_are_equal(head, table) for table in tables):
        return config
    untied = {"tie_word_embeddings": False}
    nested = {"text_config": config["text_config"] | untied} if config.get("text_config") else {}
    return config | untied | nested


def _are_equal(first: Weight, second: Weight) -> bool:
    for start in range(0, first.elements, _CHUNK_ELEMENTS):
        stop = min(start + _CHUNK_ELEMENTS, first.elements)
        ours, theirs = (weight.read_elements(start, stop).astype(np.float32) for weight in (first, second))
        if not np.array_equal(ours, theirs):
            return False
    return True
