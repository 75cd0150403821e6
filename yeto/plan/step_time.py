"""An estimate of the trainer's time for a step in which every answer has its longest length."""

from dataclasses import dataclass

from yeto.config.job import Offload
from yeto.config.nodes import Island
from yeto.families import config_number, trains_packed
from yeto.families.attention import attention_sizes, layer_kinds
from yeto.families.flops import ForwardFlops
from yeto.plan.memory import TrainerModel
from yeto.plan.passes import whole_answers_in_a_pass

_ACHIEVED = 0.5
"""The share of a card's peak that a whole layer is taken to reach."""
_EXPOSED = 0.25
"""The share of overlapped gathering that is taken to delay the computation even so."""
_HOST_LINK = 5e9
_HOST_ADAM = 0.2e9
"""Bytes a second between a card and its host, and parameters a second updated there, while all ranks do the same."""


@dataclass(frozen=True)
class Speeds:
    """Of the island's slowest parts, in operations and bytes a second."""

    flops: float
    link: float
    """From one card to the others of its node."""
    fabric: float
    """From one node to the others."""
    ranks_per_node: int

    @classmethod
    def of(cls, island: Island) -> "Speeds":
        on_cpu = island.family == "cpu"
        nodes = [member.node for member in island.working]
        gigabits = [node.fabric_gbit_s or (25 if node.fabric == "tcp" else 100 * node.cards) for node in nodes]
        return cls(
            flops=min(node.tflops or (0.2 if on_cpu else 150) for node in nodes) * 1e12,
            link=min(node.link_gb_s or (2 if on_cpu else 100) for node in nodes) * 1e9,
            fabric=min(gigabits) * 1e9 / 8,
            ranks_per_node=min(len(member.cards) for member in island.working),
        )

    def _neighbours(self, size: int, stride: int) -> int:
        """Of a group whose ranks are `stride` apart, those in one node."""
        if size * stride <= self.ranks_per_node and self.ranks_per_node % (size * stride):
            return max(1, size // 2)  # some such groups straddle two nodes
        return max(1, min(size, self.ranks_per_node // stride))

    def gather_s(self, size_bytes: float, ranks: int, stride: int = 1) -> float:
        """Also a reduce-scatter. Each group's buffer enters each of its nodes once."""
        neighbours = self._neighbours(ranks, stride)
        within = size_bytes * (1 - 1 / neighbours) / self.link
        across = size_bytes * (1 - neighbours / ranks) * self.ranks_per_node / neighbours / self.fabric
        return max(within, across)

    def all_to_all_s(self, size_bytes: float, ranks: int) -> float:
        neighbours = self._neighbours(ranks, 1)
        within = size_bytes * (neighbours - 1) / ranks / self.link
        across = size_bytes * (1 - neighbours / ranks) * self.ranks_per_node / self.fabric
        return max(within, across)


@dataclass(frozen=True)
class StepTime:
    parts: dict[str, float]
    """Seconds, by what takes them."""
    collective_bytes: float

    @property
    def seconds(self) -> float:
        shorter = min(self.parts["arithmetic"], self.parts["gathering weights"])
        return sum(self.parts.values()) - (1 - _EXPOSED) * shorter

    @property
    def bound(self) -> str:
        return max(self.parts, key=self.parts.__getitem__)


def _gathering(model: TrainerModel, ranks: int, speeds: Speeds) -> tuple[float, float]:
    """The seconds and the bytes of one pass, with its reduction of gradients."""
    settings = model.job.trainer
    sizes = model.sizes(ranks)
    shards = model.shards(ranks)
    expert_ranks = settings.expert_parallel or 1
    reduced = 4 if settings.reduce_dtype == "fp32" else model.value_bytes
    learning_share = sizes.learning / sizes.held
    element_bytes = model.value_bytes * (2 + model.extra_forward_passes) + reduced * learning_share
    experts = sizes.gathered_experts.total()
    seconds = speeds.gather_s(element_bytes * (sizes.gathered.total() - experts), shards)
    seconds += speeds.gather_s(element_bytes * experts, max(1, shards // expert_ranks), stride=expert_ranks)
    seconds += speeds.gather_s(2 * reduced * sizes.learning, ranks // shards, stride=shards)
    return seconds, element_bytes * sizes.gathered.total()


def _ulysses_values(model: TrainerModel) -> int:
    """What one token sends in one forward pass."""
    sizes = attention_sizes(model.config)
    ranks = model.job.trainer.sequence_parallel
    by_kind = {"linear": 4 * sizes.linear_heads * sizes.linear_size, "sparse": ranks * sizes.latent_size}
    dense = (sizes.heads + max(sizes.key_heads, ranks)) * (sizes.key_size + sizes.value_size)
    return sum(by_kind.get(kind, dense) for kind in layer_kinds(model.config))


def step_time(model: TrainerModel, ranks: int, offload: Offload, speeds: Speeds) -> StepTime:
    """Of the busiest rank, for which all the others wait."""
    job = model.job
    settings = job.trainer
    rollout = job.rollout
    sizes = model.sizes(ranks)
    sequence_ranks = settings.sequence_parallel

    answers = -(-rollout.prompts_per_step // settings.mini_batches) * rollout.answers_per_prompt
    own_answers = -(-answers // max(1, ranks // sequence_ranks))
    per_pass = whole_answers_in_a_pass(job, trains_packed(model.config))
    passes = -(-own_answers // per_pass) * settings.mini_batches
    branches = min(rollout.answers_per_prompt, per_pass, own_answers)
    tree = [(rollout.max_prompt_tokens, [rollout.max_new_tokens] * branches)]
    own_trees = own_answers / branches * settings.mini_batches / sequence_ranks
    own_tokens = own_trees * (rollout.max_prompt_tokens + branches * rollout.max_new_tokens)

    elements = model.parameter_shapes.elements
    forward = model.remember(("flops",), lambda: ForwardFlops(model.config, elements()))
    forwards = 1 + model.extra_forward_passes
    backward_share = len([layer for layer in sizes.layers if sizes.gathered_learning[layer]]) / len(sizes.layers)
    repeats = settings.recomputes(model.on_cpu) * backward_share
    flops = forward(tree) * (forwards + repeats + 2 * backward_share) + forward.indexing(tree) * forwards
    exchanged_bytes = model.value_bytes * own_tokens * (forwards + repeats + backward_share)
    expert_ranks = settings.expert_parallel or 1
    routed_values = 2 * len(sizes.gathered_experts) * config_number(model.config, "hidden_size")
    routed_values *= config_number(model.config, "num_experts_per_tok")
    routed_bytes = exchanged_bytes * routed_values if expert_ranks > 1 else 0
    ulysses_bytes = exchanged_bytes * _ulysses_values(model) if sequence_ranks > 1 else 0
    gathering_s, gathered_bytes = _gathering(model, ranks, speeds)

    offloading_s = 0.0
    if offload != "none" and not model.on_cpu:
        moved = model.value_bytes * passes * (sizes.learning + (offload == "full") * (forwards + 1) * sizes.held)
        updates = settings.mini_batches * sizes.learning
        offloading_s = (moved + 4 * updates) / _HOST_LINK + updates / _HOST_ADAM
    parts = {
        "arithmetic": own_trees * flops / (_ACHIEVED * speeds.flops),
        "gathering weights": passes * gathering_s,
        "sending tokens to experts": speeds.all_to_all_s(routed_bytes, expert_ranks),
        "sequence parallelism": speeds.all_to_all_s(ulysses_bytes, sequence_ranks),
        "offloading": offloading_s,
    }
    return StepTime(parts, passes * gathered_bytes + routed_bytes + ulysses_bytes)
