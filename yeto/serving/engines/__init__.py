"""The kinds of engine. Each owns its command, its formats and its abilities.

Begin with `base.py`, which has what the plan may ask of a kind. `builtin.py` is the short one.
"""

from collections.abc import Mapping

from yeto.config.engine import EngineKind
from yeto.config.nodes import Island, Member
from yeto.exchange.nodes.facts import NodeFacts
from yeto.families.settings import ModelConfig
from yeto.serving.engines.base import Engine
from yeto.serving.engines.builtin import BuiltIn
from yeto.serving.engines.vllm.engine import Vllm

KINDS: dict[EngineKind, type[Engine]] = {"vllm": Vllm, "builtin": BuiltIn}


def kind_of(island: Island) -> type[Engine]:
    return KINDS[island.engine.kind(island.family)]


def engine_of(
    island: Island, config: ModelConfig, facts: Mapping[str, NodeFacts] | None = None, member: Member | None = None
) -> Engine:
    """The island's engine for the model with this config, by default as its first node has it."""
    return kind_of(island)(island, member or island.members[0], facts or {}, config)
