"""What a node's vLLM can do, by its version, its cards and the inventory's settings for it."""

import re
from dataclasses import dataclass

from yeto.config.job import Format, Job
from yeto.config.nodes import Island, Member
from yeto.errors import BadInput
from yeto.families import config_number, has_experts, model_type, modes_off
from yeto.families.base import ModelConfig
from yeto.hardware import versions
from yeto.hardware.catalog import Catalog
from yeto.plan.commands import NodeFacts

_FIRST_FP8 = 8.9
_FIRST_WITHOUT_CUTLASS_INT8 = 10.0
_BLOCKS_ROUTES = re.compile(
    r"no-enable-prefix-caching|(decode|prefill)-context-parallel-size|(?<!\S)-(dcp|pcp)\b"
    r"|enable-adaptive-verification\W+true"
)
_MAKES_LISTS_OF_EXPERTS = re.compile(r"enable-eplb|dynamic-eplb\W+true|enable-fused-mc2\W+[12t]")
_V2_RUNNER = "VLLM_USE_V2_MODEL_RUNNER"


def _capability(island: Island) -> float | None:
    card = Catalog().find(island.members[0].node.card or "")
    return card.capability if card else None


def has_fp8(island: Island) -> bool:
    """A card that the inventory declares is taken at its word."""
    return island.family == "cuda" and (_capability(island) or _FIRST_FP8) >= _FIRST_FP8


def lacks_cutlass_int8(island: Island) -> bool:
    """vLLM picks that kernel there all the same, and dies."""
    return (_capability(island) or 0) >= _FIRST_WITHOUT_CUTLASS_INT8


def _has_routes_to_replay(config: ModelConfig) -> bool:
    return has_experts(config) and "routing_replay" not in modes_off(config)


@dataclass(frozen=True)
class VllmFeatures:
    """A version that is not known yet, as in a plan, counts as the newest."""

    island: Island
    member: Member
    facts: NodeFacts
    config: ModelConfig

    @property
    def _version(self) -> str | None:
        if self.island.family == "npu":
            return self.facts.vllm_ascend
        return None if self.island.engine.executable else self.facts.vllm

    @property
    def _name(self) -> str:
        return f"{'vllm-ascend' if self.island.family == 'npu' else 'vLLM'} {self._version}"

    @property
    def arguments(self) -> str:
        """The inventory's, in one spelling."""
        return " ".join(self.island.engine.args).replace("_", "-").lower()

    def is_before(self, series: tuple[int, int]) -> bool:
        return self._version is not None and versions.series(self._version) < series

    @property
    def _asks_for_v2_runner(self) -> bool:
        return (self.member.node.env | self.island.engine.env).get(_V2_RUNNER) == "1"

    @property
    def has_ascends_first_runner(self) -> bool:
        is_old = self.island.family == "npu" and self.is_before(versions.FIRST_ONLY_V2_RUNNER)
        return is_old and not self._asks_for_v2_runner

    def why_no_routes(self) -> str | None:
        """What would keep the engine from starting, if it were asked for its routed experts."""
        if not self.island.runs_vllm:
            return None
        if self.island.family == "cpu":
            return "vLLM reports none on a CPU"
        if self.is_before(versions.FIRST_ROUTES):
            return f"{self._name} reports none"
        if self.is_before(versions.FIRST_ONLY_V2_RUNNER) and not self._asks_for_v2_runner:
            return f"{self._name} reports them only with {_V2_RUNNER}=1"
        obstacle = _BLOCKS_ROUTES.search(self.arguments)
        return f"`engine.args` has {obstacle[0]}" if obstacle else None

    def reports_routes(self, job: Job) -> bool:
        if job.trainer.replay_routing is False or not _has_routes_to_replay(self.config):
            return False
        obstacle = self.why_no_routes()
        if obstacle and job.trainer.replay_routing:
            raise self._refusal(
                f"cannot report the experts that trainer.replay_routing needs: {obstacle}", "Remove that key"
            )
        return not obstacle

    @property
    def can_reload(self) -> bool:
        if _MAKES_LISTS_OF_EXPERTS.search(self.arguments):
            return False
        if self.island.family != "npu":
            return True
        first = versions.FIRST_NPU_RELOAD
        if model_type(self.config) == "glm5_next":
            first = versions.FIRST_GLM_RELOAD
        elif config_number(self.config, "index_topk"):
            first = versions.FIRST_SPARSE_RELOAD
        return not self.is_before(first)

    def require_support(self, job: Job, format: Format, *, trains: bool) -> None:
        if format != "bf16" and self.is_before(versions.FIRST_PARTLY_QUANTIZED):
            raise self._refusal(
                f"has {self._name}, which does not load {format}", "Use 0.24 or later, or `format: bf16`"
            )
        if (
            self.island.family == "npu"
            and model_type(self.config) == "glm5_next"
            and self.is_before(versions.FIRST_GLM)
        ):
            raise self._refusal(f"has {self._name}, which does not know GLM-5.3", "Use 0.35, or at least 0.28")
        if job.has_fp32_head and self.is_before(versions.FIRST_FP32_HEAD):
            raise self._refusal(
                f"has {self._name}, which has no FP32 head", "Use 0.32, or set trainer.fp32_head to false"
            )
        if job.has_fp32_head and "--hf-overrides" in self.arguments and "head-dtype" not in self.arguments:
            raise self._refusal(
                "has --hf-overrides, which would replace the FP32 head's", 'Add "head_dtype": "float32" there'
            )
        if trains and job.rollout.temperature != 1 and self.has_ascends_first_runner:
            raise self._refusal(
                f"has {self._name}, whose log-probs ignore rollout.temperature",
                f"Set that to 1, use 0.35, or set {_V2_RUNNER} to 1 under `engine.env`",
            )

    def _refusal(self, cause: str, fix: str) -> BadInput:
        return BadInput(f"the sampler {self.member.node.name!r} {cause}. {fix}.")


def routing_notes(islands: list[Island], job: Job, config: ModelConfig) -> dict[str, str | None]:
    """By sampler island, why its routing is not replayed. It is empty if there is none to replay."""
    if job.trainer.replay_routing is False or not _has_routes_to_replay(config):
        return {}
    notes = {}
    for island in islands:
        features = VllmFeatures(island, island.members[0], NodeFacts(), config)
        notes[island.name] = None if features.reports_routes(job) else features.why_no_routes()
    return notes
