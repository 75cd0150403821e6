"""The blocks of a release's tensors that transformers cuts or reorders as it loads them.

No rank's rows are a run of such a tensor. So its parameters are gathered whole, and transformers puts them together.
"""

from collections import defaultdict

import torch

from yeto.exchange.releases.blocks import as_bytes
from yeto.modeling.arrays import to_numpy, torch_dtype
from yeto.modeling.devices import HOST
from yeto.modeling.quantized.grid import quantize_rows
from yeto.modeling.structure.tensor_map import stored_form
from yeto.quant.writer import Piece
from yeto.trainer.backends.base import Snapshot
from yeto.trainer.backends.shards import Rounded, Shard, ShardedWeights


class ConvertedBlocks:
    def __init__(self, policy: ShardedWeights) -> None:
        self._policy = policy
        self._parameters: dict[str, set[str]] = defaultdict(set)
        """By the stored tensor that they come from."""
        for shard in policy.trained:
            for weight in shard.binding.weights if shard.binding.convert else ():
                self._parameters[weight.name].add(shard.name)
        self._own_pieces: dict[str, dict[int, Piece]] = defaultdict(dict)
        self._gathered: dict[str, torch.Tensor] = {}

    def claims(self, number: int, piece: Piece) -> bool:
        """Whether the block is one of these. The ranks take them in turn."""
        name = piece.output.weight.name
        if name not in self._parameters:
            return False
        ranks = self._policy.ranks
        if (number - ranks.rank) % ranks.stage_size == 0:
            self._own_pieces[name][number] = piece
        return True

    def take(self, shard: Shard, rounded: Rounded) -> Snapshot:
        """A tensor's blocks come with the last of its parameters. Every rank must call this."""
        whole = self._policy.ranks.gather_rows(rounded.values, shard.full_shape[0])
        self._gathered[shard.name] = whole.view(shard.shape)
        names = self._parameters[shard.binding.weights[0].name]
        if not names <= self._gathered.keys():
            return {}
        stored = stored_form(self._policy.model, {name: self._gathered.pop(name) for name in names})
        blocks = {}
        for weight in shard.binding.weights:
            # A checkpoint's names may have a prefix that a model built afresh does not save.
            [tensor] = stored.values() if len(stored) == 1 else [stored[weight.name]]
            for number, piece in self._own_pieces[weight.name].items():
                blocks[number] = as_bytes(to_numpy(_content(piece, tensor).to(HOST, copy=True)))
        return blocks


def _content(piece: Piece, tensor: torch.Tensor) -> torch.Tensor:
    output = piece.output
    if output.holds == "values":
        return tensor.reshape(-1)[piece.start : piece.stop].to(torch_dtype(output.dtype))
    codes, scales = quantize_rows(tensor[piece.start : piece.stop], output.bits)
    return codes if output.holds == "codes" else scales.to(torch_dtype(output.dtype))
