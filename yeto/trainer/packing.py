"""From a step's groups to each rank's micro-batches. Answers share their prompt's tokens, and nothing is padded."""

from dataclasses import dataclass, field

import torch

from yeto.algorithms.advantages import advantages_of
from yeto.config.job import Job
from yeto.exchange.samples import Answer, Group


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


def pack_groups(groups: list[Group], job: Job, budget: int) -> list[PackedGroup]:
    """A tree for each group, or several where one would pass the token budget."""
    trees = []
    for group in groups:
        trees.append(PackedGroup(group.prompt_tokens, [], group.island, group.images))
        for answer, advantage in zip(group.answers, advantages_of(group, job), strict=True):
            if trees[-1].branches and trees[-1].tokens + len(answer.tokens) - 1 > budget:
                trees.append(PackedGroup(group.prompt_tokens, [], group.island, group.images))
            trees[-1].branches.append(Branch(answer, advantage))
    return trees


def assign_micro_batches(trees: list[PackedGroup], ranks: int, budget: int) -> list[list[list[PackedGroup]]]:
    """Each rank's micro-batches: within the budget, and as even as a greedy deal gets. A budget of 0 packs nothing.

    Every rank must make as many passes as any other, or FSDP's collectives hang, so a short one gets filler.
    """
    ordered = sorted(trees, key=lambda tree: -tree.tokens)
    size = max(budget, 1)
    passes = -(-sum(min(tree.tokens, size) for tree in trees) // (size * ranks))
    while True:
        bins: list[list[PackedGroup]] = [[] for _ in range(passes * ranks)]
        loads = [0] * len(bins)
        for tree in ordered:
            lightest = loads.index(min(loads))
            bins[lightest].append(tree)
            loads[lightest] += tree.tokens
        if all(load <= budget or len(own) <= 1 for load, own in zip(loads, bins, strict=True)):
            return [
                [own or [lone_sequence([0, 0], counts=False)] for own in bins[rank::ranks]] for rank in range(ranks)
            ]
        passes += 1


class MicroBatch:
    """One row of input, and beside it a flat vector of each thing that the loss needs of the sampled tokens."""

    def __init__(self, trees: list[PackedGroup], device: torch.device) -> None:
        self.trees = trees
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
                owner = len(self.islands)
                for at in [at for at, sampled in enumerate(answer.mask) if sampled] or [0]:
                    whole.append((len(inputs) + at - 1 if at else end_of_prompt, answer.tokens[at], owner))
                    real.append((answer.logprobs[at], answer.mask[at], branch.advantage))
                inputs += answer.tokens[:-1]
                self.islands.append(tree.island)
        self.inputs = torch.tensor([inputs], device=device)
        self.predictors, self.targets, self.owners = torch.tensor(whole, device=device).T.contiguous()
        self.sampler_logprobs, self.mask, self.advantages = torch.tensor(real, device=device).T.contiguous()

    @property
    def shapes(self) -> list[tuple[int, list[int]]]:
        return [(len(tree.prompt), [len(branch.answer.tokens) - 1 for branch in tree.branches]) for tree in self.trees]
