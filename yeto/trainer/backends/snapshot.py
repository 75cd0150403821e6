"""Copies each rank's blocks of each release out of the policy. It holds all of publishing's collectives."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch

from yeto.exchange.releases.blocks import BlockLayout, as_bytes
from yeto.modeling.arrays import to_numpy, torch_dtype
from yeto.modeling.structure.tensor_map import Binding
from yeto.quant.files.tensor_file import Array
from yeto.quant.writer import Piece, render
from yeto.trainer.backends.base import Snapshot
from yeto.trainer.backends.block_transfers import Transfers
from yeto.trainer.backends.converted import ConvertedBlocks
from yeto.trainer.backends.host_copies import HostCopier
from yeto.trainer.backends.shards import Grid, Rounded, Shard, ShardedWeights

_Form = tuple[str, int]
"""Values, codes or scales, and their bits."""


class _BlockSource(NamedTuple):
    """Where a block's elements are in one form of its parameter."""

    number: int
    dtype: str
    span: range
    transposed_part: slice | None
    """If the checkpoint stores experts transposed, the span is of whole experts, and this is the block's part."""
    matrix: tuple[int, ...] = ()
    """The shape of one of those experts in the parameter."""


def _block_source(number: int, piece: Piece, shard: Shard, offset: int) -> _BlockSource:
    """`offset` is where the piece's tensor begins in the parameter."""
    output = piece.output
    columns = output.weight.columns
    if output.transposed:
        part = slice(piece.start * output.shape[1], piece.stop * output.shape[1])
        return _BlockSource(
            number, output.dtype, range(offset, offset + output.weight.elements), part, output.weight.shape
        )
    unit = columns if output.holds == "codes" else 1
    first = offset // columns if output.holds == "scales" else offset
    span = range(first + piece.start * unit, first + piece.stop * unit)
    if len(output.shape) != 3 or output.weight.transposed == shard.binding.weights[0].transposed:
        return _BlockSource(number, output.dtype, span, None)
    expert = math.prod(shard.shape[1:])
    experts = range(span.start // expert * expert, -(-span.stop // expert) * expert)
    part = slice(span.start - experts.start, span.stop - experts.start)
    return _BlockSource(number, output.dtype, experts, part, tuple(shard.shape[1:]))


def _offsets(binding: Binding) -> dict[str, int]:
    """Where each stored tensor begins in a parameter, by every name that a release may have for it."""
    other_names = dict.fromkeys([binding.weights[0].stored.name, *binding.aliases], 0)
    return other_names | {weight.name: offset for weight, offset in binding.offsets()}


class Snapshotter:
    """For one stream."""

    def __init__(self, policy: ShardedWeights, block_layout: BlockLayout, grid: Grid | None = None) -> None:
        self._policy = policy
        self._grid = grid or {}
        self.block_layout = block_layout
        ranks = policy.ranks
        places: dict[str, tuple[Shard, int]] = {}
        self._converted = ConvertedBlocks(policy)
        for shard in policy.trained:
            if shard.binding.convert:
                continue
            places |= {name: (shard, offset) for name, offset in _offsets(shard.binding).items()}
        elsewhere = {name for binding in policy.trained_elsewhere for name in _offsets(binding)}

        self._transfers: dict[str, dict[_Form, Transfers]] = defaultdict(dict)
        self._own_blocks: dict[tuple[str, _Form], list[_BlockSource]] = defaultdict(list)
        self._constant: list[int] = []
        """Headers, small files, and tensors that training does not touch, such as a prediction layer."""
        loads = [0] * ranks.world
        for number, (content, size, _) in enumerate(block_layout.blocks):
            if isinstance(content, Piece) and content.output.weight.name in elsewhere:
                continue
            if isinstance(content, Piece) and self._converted.claims(number, content):
                continue
            if not isinstance(content, Piece) or content.output.weight.name not in places:
                if number % ranks.world == ranks.rank:
                    self._constant.append(number)
                continue
            shard, offset = places[content.output.weight.name]
            form = (content.output.holds, content.output.bits)
            transfers = self._transfers[shard.name]
            if form not in transfers:
                transfers[form] = Transfers(ranks, shard, of_scales=content.output.holds == "scales")
            source = _block_source(number, content, shard, offset)
            owner = transfers[form].assign(source.span, loads)
            loads[owner] += size
            if owner == ranks.rank:
                self._own_blocks[shard.name, form].append(source)

    @property
    def is_training_grid(self) -> bool:
        return self._grid == self._policy.grid

    def snapshot(self) -> Snapshot:
        snapshot: Snapshot = {}
        with HostCopier(self._policy.device, overlaps=bool(self._policy.kernels.fuser)) as copier:

            def take(shard: Shard, rounded: Rounded) -> None:
                """Every rank must do this for every shard, in the same order."""
                if shard.binding.convert:
                    snapshot.update(self._converted.take(shard, rounded))
                else:
                    copier.copy(self._own_values(shard, rounded), snapshot)

            self._policy.refresh(self._grid, take)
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

    def _own_values(self, shard: Shard, rounded: Rounded) -> dict[int, torch.Tensor]:
        """This rank's blocks of a shard, still on the card."""
        blocks = {}
        for (holds, bits), transfers in self._transfers[shard.name].items():
            rows = rounded.values
            if holds != "values":
                codes, scales = rounded.on_grid(bits)
                rows = scales if holds == "scales" else codes
            spans = transfers.deliver(rows)
            for source in self._own_blocks[shard.name, (holds, bits)]:
                values = spans[source.span]
                if source.transposed_part:
                    values = values.view(-1, *source.matrix).mT.reshape(-1)[source.transposed_part]
                dtype = torch.int8 if holds == "codes" else torch_dtype(source.dtype)
                blocks[source.number] = values.to(dtype)
        return blocks


def _untrained(piece: Piece) -> Array:
    output = piece.output
    if output.holds == "values":
        return render(piece, "fp32")[0]
    start, stop = (0, output.weight.rows) if output.transposed else (piece.start, piece.stop)
    codes, scales = Rounded(torch.from_numpy(output.weight.read(start, stop).astype("float32"))).on_grid(output.bits)
    if output.transposed:
        return to_numpy(codes.T[piece.start : piece.stop].contiguous())
    return to_numpy(scales.to(torch_dtype(output.dtype)) if output.holds == "scales" else codes)
