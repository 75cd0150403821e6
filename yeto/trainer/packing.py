"""From a step's groups to each rank's micro-batches. Answers share their prompt's tokens, and nothing is padded."""

import bisect
import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from yeto.algorithms.advantages import advantages_of
from yeto.config.job import Job
from yeto.exchange.samples import Answer, Group
from yeto.modeling.images import Inputs


@dataclass(frozen=True)
class Branch:
    answer: Answer
    advantage: float


@dataclass
class PackedGroup:
    prompt: list[int]
    branches: list[Branch] = field(default_factory=list)
    island: str = ""
    images: list[str] = field(default_factory=list)

    @property
    def tokens(self) -> int:
        # An answer's last token is predicted, and never fed in.
        return len(self.prompt) + sum(len(branch.answer.tokens) - 1 for branch in self.branches)


def lone_sequence(tokens: list[int], counts: bool = True) -> PackedGroup:
    """Every token after the first is scored."""
    rest = len(tokens) - 1
    scored = {"tokens": tokens[1:], "logprobs": [0.0] * rest, "mask": [int(counts)] * rest, "releases": [(0, rest)]}
    answer = Answer.model_validate({**scored, "reward": 0, "text": "", "truncated": False})
    return PackedGroup(tokens[:1], [Branch(answer, 0.0)])


def pack_groups(
    groups: list[Group], job: Job, budget: int, advantages: Sequence[list[float]] | None = None
) -> list[PackedGroup]:
    """Put each group's answers behind their prompt. A group that passes the token budget is split."""
    if advantages is None:
        advantages = [advantages_of(group, job) for group in groups]
    trees = []
    for group, group_advantages in zip(groups, advantages, strict=True):
        trees.append(PackedGroup(group.prompt_tokens, [], group.island, group.images))
        for answer, advantage in zip(group.answers, group_advantages, strict=True):
            if trees[-1].branches and trees[-1].tokens + len(answer.tokens) - 1 > budget:
                trees.append(PackedGroup(group.prompt_tokens, [], group.island, group.images))
            trees[-1].branches.append(Branch(answer, advantage))
    return trees


def _fill_bins(sizes: list[int], bin_count: int, budget: int) -> list[list[int]] | None:
    """Give each item to the lightest bin. Returns each bin's items, or None if one of several passes the budget."""
    bins: list[list[int]] = [[] for _ in range(bin_count)]
    loads = [(0, number) for number in range(bin_count)]
    for item, size in enumerate(sizes):
        load, lightest = loads[0]
        if bins[lightest] and load + size > budget:
            return None
        bins[lightest].append(item)
        heapq.heapreplace(loads, (load + size, lightest))
    return bins


def assign_micro_batches(trees: list[PackedGroup], ranks: int, budget: int) -> list[list[list[PackedGroup]]]:
    """Each rank's micro-batches, within the budget and about equal in size. A budget of 0 packs nothing.

    Every rank must make as many passes as any other, or FSDP's collectives hang, so an empty pass gets filler.
    """
    ordered = sorted(trees, key=lambda tree: -tree.tokens)
    sizes = [tree.tokens for tree in ordered]
    capacity = max(budget, 1)
    fewest_passes = -(-sum(min(size, capacity) for size in sizes) // (capacity * ranks))
    bins = _fill_bins(sizes, fewest_passes * ranks, budget)
    if bins is None:
        pass_counts = range(fewest_passes + 1, -(-len(sizes) // ranks) + 1)  # with the last, each has its own bin
        first_fit = bisect.bisect_left(
            pass_counts, True, key=lambda passes: _fill_bins(sizes, passes * ranks, budget) is not None
        )
        bins = _fill_bins(sizes, pass_counts[first_fit] * ranks, budget)
        assert bins is not None
    batches = [[ordered[item] for item in items] or [lone_sequence([0, 0], counts=False)] for items in bins]
    return [batches[rank::ranks] for rank in range(ranks)]


class MicroBatch:
    """One row of input, and beside it a flat vector of each thing that the loss needs of the sampled tokens."""

    def __init__(self, trees: list[PackedGroup], device: torch.device) -> None:
        self.trees = trees
        self.images: Inputs = {}
        inputs: list[int] = []
        whole: list[tuple[int, int, int]] = []
        real: list[tuple[float, float, float]] = []
        self.islands: list[str] = []
        """Of each answer."""
        for tree in trees:
            inputs += tree.prompt
            end_of_prompt = len(inputs) - 1
            for branch in tree.branches:
                answer = branch.answer
                answer_id = len(self.islands)
                for at in [at for at, sampled in enumerate(answer.mask) if sampled] or [0]:
                    whole.append((len(inputs) + at - 1 if at else end_of_prompt, answer.tokens[at], answer_id))
                    real.append((answer.logprobs[at], answer.mask[at], branch.advantage))
                inputs += answer.tokens[:-1]
                self.islands.append(tree.island)
        self.inputs = torch.tensor([inputs], device=device)
        self.predictors, self.targets, self.answer_ids = torch.tensor(whole, device=device).T.contiguous()
        self.sampler_logprobs, self.mask, self.advantages = torch.tensor(real, device=device).T.contiguous()

    @property
    def shapes(self) -> list[tuple[int, list[int]]]:
        return [(len(tree.prompt), [len(branch.answer.tokens) - 1 for branch in tree.branches]) for tree in self.trees]
