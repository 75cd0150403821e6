"""Where the sequences lie in a packed row. It is all worked out on the host, so no layer waits for the card."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from yeto.quant.files.tensor_file import Array

Shapes = Sequence[tuple[int, Sequence[int]]]
"""For each tree of a row, its prompt's length and its branches' lengths."""
_KEYS_PER_TOKEN = 2
"""A shared prompt's keys are copied for each branch. One call of attention takes this number for each own token."""


def on_device(values: Array, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(values).to(device)


class Boundaries:
    """Sequences that lie end to end, in the forms that the kernels ask for."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths = list(lengths)
        self.ends = list(itertools.accumulate(lengths))
        self.longest = max(lengths)
        self._device = device

    @functools.cached_property
    def offsets(self) -> torch.Tensor:
        """0, and then each end."""
        return on_device(np.array([0, *self.ends], np.int32), self._device)


class Segment(NamedTuple):
    """A shared prompt, one of its branches, or a whole sequence that shares nothing."""

    tokens: range
    prefix: range
    """The shared prompt that a branch continues. Empty for the others."""

    @property
    def sequence(self) -> Array:
        """The row's index of every token that this segment can see, in order."""
        return np.concatenate([_indexes(self.prefix), _indexes(self.tokens)])


class AttentionCall(NamedTuple):
    queries: slice
    keys: slice | torch.Tensor
    query_boundaries: Boundaries
    key_boundaries: Boundaries


class Reordering(NamedTuple):
    order: torch.Tensor
    inverse: torch.Tensor


class Branching(NamedTuple):
    """For a layer with a state: the roots run first, and each branch starts from its prompt's last state."""

    roots: Boundaries
    branches: Boundaries
    root_of_branch: torch.Tensor
    roots_first: Reordering | None
    """Of the row's tokens. None if they lie so already."""


class ConvolutionHistory(NamedTuple):
    """For a convolution: the first few tokens of each segment, each time behind the tokens that come before them."""

    tokens: torch.Tensor
    is_token: torch.Tensor
    """[tokens, 1]. Before a sequence's start there are zeros."""
    boundaries: Boundaries
    own: torch.Tensor
    """Where the segments' own tokens are among those."""


def _indexes(span: range) -> Array:
    return np.arange(span.start, span.stop, dtype=np.int64)


def _segments(trees: Shapes) -> list[Segment]:
    segments = []
    start = 0
    for prompt_length, branch_lengths in trees:
        lengths = [length for length in branch_lengths if length]
        if len(lengths) < 2:
            prompt_length += sum(lengths)
            lengths = []
        prompt = range(start, start + prompt_length)
        segments.append(Segment(prompt, range(0)))
        start = prompt.stop
        for length in lengths:
            segments.append(Segment(range(start, start + length), prompt))
            start += length
    return segments


class RowLayout:
    def __init__(self, trees: Shapes, device: torch.device) -> None:
        self.device = device
        self.segments = _segments(trees)
        self.length = self.segments[-1].tokens.stop
        self.longest = max(len(segment.prefix) + len(segment.tokens) for segment in self.segments)
        self._histories: dict[int, ConvolutionHistory] = {}

    def _for_each_token(self, values: list[int]) -> Array:
        return np.repeat(np.array(values, np.int64), [len(segment.tokens) for segment in self.segments])

    def _boundaries(self, segments: Sequence[Segment]) -> Boundaries:
        return Boundaries([len(segment.tokens) for segment in segments], self.device)

    @functools.cached_property
    def positions(self) -> Array:
        """Each token's place in its own sequence."""
        shifts = [segment.tokens.start - len(segment.prefix) for segment in self.segments]
        return np.arange(self.length) - self._for_each_token(shifts)

    @functools.cached_property
    def token_table(self) -> torch.Tensor:
        """Four int32 columns [4, tokens, 1]: position, prefix length, prefix start, and index less position."""
        prefix_lengths = self._for_each_token([len(segment.prefix) for segment in self.segments])
        prefix_starts = self._for_each_token([segment.prefix.start for segment in self.segments])
        table = np.stack([self.positions, prefix_lengths, prefix_starts, np.arange(self.length) - self.positions])
        return on_device(table.astype(np.int32)[..., None], self.device)

    @functools.cached_property
    def boundaries(self) -> Boundaries:
        return self._boundaries(self.segments)

    @functools.cached_property
    def attention_calls(self) -> list[AttentionCall]:
        """Each segment's queries meet its prefix's keys and then its own, so a causal kernel needs no mask."""
        batches: list[list[Segment]] = [[]]
        key_count = 0
        for segment in self.segments:
            seen = len(segment.prefix) + len(segment.tokens)
            if key_count + seen > _KEYS_PER_TOKEN * self.length:
                batches.append([])
                key_count = 0
            batches[-1].append(segment)
            key_count += seen
        return [self._attention_call(batch) for batch in batches]

    def _attention_call(self, segments: list[Segment]) -> AttentionCall:
        queries = slice(segments[0].tokens.start, segments[-1].tokens.stop)
        query_boundaries = self._boundaries(segments)
        if not any(segment.prefix for segment in segments):
            return AttentionCall(queries, queries, query_boundaries, query_boundaries)
        sequences = [segment.sequence for segment in segments]
        key_boundaries = Boundaries([len(sequence) for sequence in sequences], self.device)
        return AttentionCall(
            queries, on_device(np.concatenate(sequences), self.device), query_boundaries, key_boundaries
        )

    @functools.cached_property
    def branching(self) -> Branching | None:
        """None if no prompt is shared."""
        roots = [segment for segment in self.segments if not segment.prefix]
        branches = [segment for segment in self.segments if segment.prefix]
        if not branches:
            return None
        root_numbers = {root.tokens: number for number, root in enumerate(roots)}
        order = np.concatenate([_indexes(segment.tokens) for segment in (*roots, *branches)])
        roots_first = None
        if (order != np.arange(self.length)).any():
            roots_first = Reordering(on_device(order, self.device), on_device(order.argsort(), self.device))
        return Branching(
            roots=self._boundaries(roots),
            branches=self._boundaries(branches),
            root_of_branch=on_device(np.array([root_numbers[branch.prefix] for branch in branches]), self.device),
            roots_first=roots_first,
        )

    def history(self, tokens_back: int) -> ConvolutionHistory:
        if tokens_back not in self._histories:
            parts = []
            for segment in self.segments:
                earlier = _indexes(segment.prefix[max(0, len(segment.prefix) - tokens_back) :])
                zeros = np.full(tokens_back - len(earlier), -1)
                parts.append(np.concatenate([zeros, earlier, _indexes(segment.tokens[:tokens_back])]))
            tokens = np.concatenate(parts)
            is_own = np.concatenate([np.arange(len(part)) >= tokens_back for part in parts])
            self._histories[tokens_back] = ConvolutionHistory(
                tokens=on_device(tokens.clip(min=0), self.device),
                is_token=on_device(tokens[:, None] >= 0, self.device),
                boundaries=Boundaries([len(part) for part in parts], self.device),
                own=on_device(np.flatnonzero(is_own), self.device),
            )
        return self._histories[tokens_back]
