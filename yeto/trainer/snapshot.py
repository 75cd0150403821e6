"""Copies each rank's blocks of each release out of the policy. It holds all of publishing's collectives."""

import torch
import torch.distributed as dist

from yeto.exchange.releases.cutting import Cut, as_bytes
from yeto.modeling.arrays import to_numpy, torch_dtype
from yeto.quant.tensor_file import Array
from yeto.quant.writer import Piece, render
from yeto.trainer.policy import Policy, Rounded, Shard
from yeto.trainer.sharding import gather_rows

Snapshot = dict[int, Array]
"""The bytes of this rank's blocks, by their numbers."""


class Snapshotter:
    """For one stream."""

    def __init__(self, policy: Policy, cut: Cut) -> None:
        self.cut = cut
        self._mine = {
            number for number, owner in enumerate(cut.owners(dist.get_world_size())) if owner == dist.get_rank()
        }
        places: dict[str, tuple[Shard, int]] = {}
        for shard in policy.shards:
            places |= dict.fromkeys([shard.binding.weights[0].stored.name, *shard.binding.aliases], (shard, 0))
            places |= {weight.name: (shard, offset) for weight, offset in shard.binding.offsets()}
        self._pieces: dict[int, list[tuple[int, Piece, int]]] = {id(shard): [] for shard in policy.shards}
        self.constant: Snapshot = {}
        """Headers, small files, and tensors that training does not touch, such as a prediction layer."""
        for number, (content, _, _) in enumerate(cut.blocks):
            if isinstance(content, Piece) and content.output.weight.name in places:
                shard, offset = places[content.output.weight.name]
                self._pieces[id(shard)].append((number, content, offset))
            elif number in self._mine:
                self.constant[number] = as_bytes(_untrained(content) if isinstance(content, Piece) else content)

    def take(self, shard: Shard, rounded: Rounded) -> Snapshot:
        """Every rank must call this for every shard, in the same order."""
        gathered: dict[tuple[str, int], torch.Tensor] = {}
        blocks = {}
        for number, (output, start, stop), offset in self._pieces[id(shard)]:
            if (form := (output.holds, output.bits)) not in gathered:
                own = (
                    rounded.values
                    if output.holds == "values"
                    else rounded.on_grid(output.bits)[output.holds == "scales"]
                )
                whole = gather_rows(own, len(shard.parameter))
                still_fused = len(output.shape) == 3 and shard.binding.weights[0].transposed
                gathered[form] = (whole.transpose(1, 2) if still_fused else whole).reshape(-1)
            if number in self._mine:
                columns = output.weight.columns
                unit = columns if output.holds == "codes" else 1
                first = offset // columns if output.holds == "scales" else offset
                values = gathered[form][first + start * unit : first + stop * unit]
                blocks[number] = as_bytes(to_numpy(values.to("cpu", torch_dtype(output.dtype), copy=True)))
        return blocks


def _untrained(piece: Piece) -> Array:
    output = piece.output
    if output.holds == "values":
        return render(piece, "fp32")[0]
    rows = Rounded(torch.from_numpy(output.weight.read(piece.start, piece.stop).astype("float32")))
    return to_numpy(rows.on_grid(output.bits)[output.holds == "scales"].to(torch_dtype(output.dtype)))
