"""From a step's groups to each rank's micro-batches. Answers share their prompt's tokens, and nothing is padded."""

from dataclasses import dataclass, field

import torch

from yeto.config.job import Job
from yeto.exchange.samples import Answer, Group
from yeto.modeling.attention import PackedRow
from yeto.trainer.losses import group_advantages, token_share


@dataclass(frozen=True)
class Branch:
    answer: Answer
    advantage: float
    share: float


@dataclass
class Tree:
    prompt: list[int]
    branches: list[Branch] = field(default_factory=list)

    @property
    def tokens(self) -> int:
        # An answer's last token is predicted, and never fed in.
        return len(self.prompt) + sum(len(branch.answer.tokens) - 1 for branch in self.branches)


def _filler() -> Tree:
    """Every rank must make as many passes as any other, or FSDP's collectives hang."""
    answer = Answer(tokens=[0], logprobs=[0.0], mask=[0], releases=[(0, 1)], reward=0, text="", truncated=False)
    return Tree([0], [Branch(answer, 0.0, 0.0)])


def plant(groups: list[Group], job: Job) -> list[Tree]:
    """A tree for each group, or several where one would pass the token budget."""
    answers = [answer for group in groups for answer in group.answers]
    totals = sum(sum(answer.mask) for answer in answers), len(answers), job.rollout.max_new_tokens
    trees = []
    for group in groups:
        rewards = torch.tensor([answer.reward for answer in group.answers], dtype=torch.float64)
        advantages = group_advantages(rewards, job.algorithm.normalize_advantages).tolist()
        trees.append(Tree(group.prompt_tokens))
        for answer, advantage in zip(group.answers, advantages, strict=True):
            if trees[-1].branches and trees[-1].tokens + len(answer.tokens) - 1 > job.trainer.micro_batch_tokens:
                trees.append(Tree(group.prompt_tokens))
            trees[-1].branches.append(
                Branch(answer, advantage, token_share(job.algorithm.aggregation, sum(answer.mask), *totals))
            )
    return trees


def deal(trees: list[Tree], ranks: int, budget: int) -> list[list[list[Tree]]]:
    """Each rank's micro-batches: as many on every rank, within the budget, and as even as a greedy deal gets."""
    ordered = sorted(trees, key=lambda tree: -tree.tokens)
    passes = max(1, -(-sum(min(tree.tokens, budget) for tree in trees) // (budget * ranks)))
    while True:
        bins: list[list[Tree]] = [[] for _ in range(passes * ranks)]
        loads = [0] * len(bins)
        for tree in ordered:
            lightest = loads.index(min(loads))
            bins[lightest].append(tree)
            loads[lightest] += tree.tokens
        if all(load <= budget or len(own) == 1 for load, own in zip(loads, bins, strict=True)):
            return [[own or [_filler()] for own in bins[rank::ranks]] for rank in range(ranks)]
        passes += 1


class MicroBatch:
    """One row of input, and beside it a flat vector of each thing that the loss needs of the answers' tokens."""

    def __init__(self, trees: list[Tree], device: torch.device) -> None:
        inputs: list[int] = []
        predictors: list[int] = []
        for tree in trees:
            inputs += tree.prompt
            end_of_prompt = len(inputs) - 1
            for branch in tree.branches:
                predictors += [end_of_prompt, *range(len(inputs), len(inputs) + len(branch.answer.tokens) - 1)]
                inputs += branch.answer.tokens[:-1]
        branches = [branch for tree in trees for branch in tree.branches]
        shapes = [(len(tree.prompt), [len(branch.answer.tokens) - 1 for branch in tree.branches]) for tree in trees]
        self.row = PackedRow(shapes, device)
        self.inputs = torch.tensor([inputs], device=device)
        self.predictors = torch.tensor(predictors, device=device)
        self.targets = torch.tensor([token for branch in branches for token in branch.answer.tokens], device=device)
        columns = [
            (logprob, mask, branch.advantage, branch.share * mask)
            for branch in branches
            for logprob, mask in zip(branch.answer.logprobs, branch.answer.mask, strict=True)
        ]
        self.sampler_logprobs, self.mask, self.advantages, self.shares = torch.tensor(columns, device=device).T
