"""The floating-point operations of a forward pass. The plan and the trainer's MFU count them alike."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from yeto.families import is_vision
from yeto.families.attention import attention_sizes, layer_kinds
from yeto.families.settings import ModelConfig, config_number, expert_count


def _pairs(length: int, most: int) -> int:
    """The pairs of a query and a key in one causal sequence, if a query sees a limited number of keys."""
    rising = min(length, most)
    return rising * (rising + 1) // 2 + (length - rising) * most


class ForwardFlops:
    def __init__(self, config: ModelConfig, elements: Mapping[str, int]) -> None:
        """`elements` has the size of each parameter."""
        used = config_number(config, "num_experts_per_tok") / max(1, expert_count(config))
        in_layers = {name: size for name, size in elements.items() if ".layers." in name and not is_vision(name)}
        self._per_token = 2 * sum(size * used if ".experts." in name else size for name, size in in_layers.items())
        self._per_scored_token = 2 * config_number(config, "vocab_size") * config_number(config, "hidden_size")
        self._sizes = attention_sizes(config)
        self._layers = Counter(layer_kinds(config))
        self._per_token += self._layers["linear"] * 6 * self._sizes.linear_heads * self._sizes.linear_size**2
        indexers = sum(name.endswith(".indexer.wk.weight") for name in elements)
        indexer_width = config_number(config, "index_n_heads") * config_number(config, "index_head_dim")
        self._per_indexed_pair = 2 * indexers * indexer_width / (config_number(config, "index_kpool") or 1)

    def _attention(self, length: int) -> float:
        sizes = self._sizes
        dense_pairs = self._layers["full"] * _pairs(length, length)
        dense_pairs += self._layers["sliding"] * _pairs(length, sizes.window)
        sparse_pairs = self._layers["sparse"] * _pairs(length, sizes.selected_tokens)
        per_head = (sizes.key_size + sizes.value_size) * dense_pairs + 2 * sizes.latent_size * sparse_pairs
        return 2 * sizes.heads * per_head

    def indexing(self, trees: Iterable[tuple[int, Sequence[int]]]) -> float:
        """Of sparse attention's indexers, which have no backward pass."""
        lengths = [prompt + branch for prompt, branches in trees for branch in branches]
        return self._per_indexed_pair * sum(length**2 / 2 for length in lengths if length > self._sizes.selected_tokens)

    def head(self, trees: Iterable[tuple[int, Sequence[int]]]) -> float:
        return self._per_scored_token * sum(sum(branches) + len(branches) for _, branches in trees)

    def __call__(self, trees: Iterable[tuple[int, Sequence[int]]]) -> float:
        """Of a row, given each prompt's length and its branches'. A shared prompt counts once."""
        total = 0.0
        for prompt, branches in trees:
            total += self._per_token * (prompt + sum(branches)) + self._attention(prompt)
            total += self.head([(prompt, branches)])
            total += sum(self._attention(prompt + branch) - self._attention(prompt) for branch in branches)
        return total
