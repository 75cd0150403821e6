"""Copies each rank's blocks of each release out of the policy. It holds all of publishing's collectives."""

from collections.abc import Iterator

import torch

from yeto.exchange.releases.blocks import BlockLayout, as_bytes
from yeto.modeling.arrays import to_numpy, torch_dtype
from yeto.modeling.devices import HOST
from yeto.quant.tensor_file import Array
from yeto.quant.writer import Piece, render
from yeto.trainer.backends.base import Snapshot
from yeto.trainer.backends.fsdp2.model import Grid, Rounded, Shard, ShardedModel


class Snapshotter:
    """For one stream."""

    def __init__(self, policy: ShardedModel, block_layout: BlockLayout, grid: Grid | None = None) -> None:
        self._policy = policy
        self._grid = grid or {}
        self.block_layout = block_layout
        self._ranks = policy.ranks
        self._mine = {
            number for number, owner in enumerate(block_layout.owners(self._ranks.world)) if owner == self._ranks.rank
        }
        places: dict[str, tuple[Shard, int]] = {}
        for shard in policy.trained:
            places |= dict.fromkeys([shard.binding.weights[0].stored.name, *shard.binding.aliases], (shard, 0))
            places |= {weight.name: (shard, offset) for weight, offset in shard.binding.offsets()}
        self._pieces: dict[int, list[tuple[int, Piece, int]]] = {id(shard): [] for shard in policy.trained}
        self._constant: list[int] = []
        """Headers, small files, and tensors that training does not touch, such as a prediction layer."""
        for number, (content, _, _) in enumerate(block_layout.blocks):
            if isinstance(content, Piece) and content.output.weight.name in places:
                shard, offset = places[content.output.weight.name]
                self._pieces[id(shard)].append((number, content, offset))
            elif number in self._mine:
                self._constant.append(number)

    @property
    def is_training_grid(self) -> bool:
        return self._grid == self._policy.grid

    def snapshot(self) -> Snapshot:
        snapshot: Snapshot = {}
        self._policy.refresh(self._grid, lambda shard, rounded: snapshot.update(self.take(shard, rounded)))
        return snapshot

    def blocks(
        self, snapshot: Snapshot, parent: Snapshot | None, *, with_constant: bool
    ) -> Iterator[tuple[int, Array, Array | None]]:
        """Each with its bytes in the parent. What never changes is read from the base model, for full releases only."""
        for number in sorted([*snapshot, *(self._constant if with_constant else ())]):
            if number in snapshot:
                yield number, snapshot[number], parent[number] if parent else None
            else:
                content = self.block_layout.blocks[number].content
                values = as_bytes(_untrained(content) if isinstance(content, Piece) else content)
                yield number, values, values

    def take(self, shard: Shard, rounded: Rounded) -> Snapshot:
        """Every rank must call this for every shard, in the same order."""
        gathered: dict[tuple[str, int], torch.Tensor] = {}
        blocks = {}
        for number, (output, start, stop), offset in self._pieces[id(shard)]:
            form = (output.holds, output.bits)
            if form not in gathered:
                rows = rounded.values
                if output.holds != "values":
                    codes, scales = rounded.on_grid(output.bits)
                    rows = scales if output.holds == "scales" else codes
                whole = self._ranks.gather_rows(rows, len(shard.parameter))
                still_fused = len(output.shape) == 3 and shard.binding.weights[0].transposed
                gathered[form] = (whole.view(shard.shape).transpose(1, 2) if still_fused else whole).reshape(-1)
            if number in self._mine:
                columns = output.weight.columns
                unit = columns if output.holds == "codes" else 1
                first = offset // columns if output.holds == "scales" else offset
                values = gathered[form][first + start * unit : first + stop * unit]
                blocks[number] = as_bytes(to_numpy(values.to(HOST, torch_dtype(output.dtype), copy=True)))
        return blocks


def _untrained(piece: Piece) -> Array:
    output = piece.output
    if output.holds == "values":
        return render(piece, "fp32")[0]
    rows = Rounded(torch.from_numpy(output.weight.read(piece.start, piece.stop).astype("float32")))
    return to_numpy(rows.on_grid(output.bits)[output.holds == "scales"].to(torch_dtype(output.dtype)))
