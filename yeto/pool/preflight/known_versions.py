"""The engines' versions as far as they are known without asking a node, for a plan and for a dry run."""

import contextlib
import hashlib
import re
from pathlib import Path

from yeto.atomic import replacing
from yeto.config.nodes import Inventory, Node
from yeto.exchange.nodes.facts import NodeFacts
from yeto.exchange.records import Malformed, Record, decode
from yeto.pool.home import state_folder
from yeto.pool.preflight.inspection import NodeInfo

_VLLM_IMAGE = re.compile(r"(?:^|/)vllm(-ascend|-openai)?:v?(0\.\d+(?:\.\d+)?(?:rc\d+)?)")


class _Versions(Record):
    vllm: str | None
    vllm_ascend: str | None


def _file(node: Node) -> Path:
    machine = [node.source, node.name] if node.source else [node.ssh, node.jump]
    software = [node.image, node.python, node.setup, node.env.get("PYTHONPATH")]
    return state_folder() / "versions" / hashlib.sha256(repr([machine, software]).encode()).hexdigest()[:32]


def remember(node: Node, info: NodeInfo) -> None:
    file = _file(node)
    versions = _Versions(vllm=info.packages.get("vllm"), vllm_ascend=info.packages.get("vllm-ascend"))
    with contextlib.suppress(OSError):  # without it, a dry run says what it assumes
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as scratch:
            scratch.write_bytes(versions.encode())


def recall(node: Node) -> NodeFacts | None:
    try:
        versions = decode(_Versions, _file(node).read_bytes(), node.name)
    except (OSError, Malformed):
        return None
    return NodeFacts(vllm=versions.vllm, vllm_ascend=versions.vllm_ascend)


def _named_by_image(node: Node) -> NodeFacts:
    image = _VLLM_IMAGE.search(node.image or "")
    if not image:
        return NodeFacts()
    return NodeFacts(vllm=image[2], vllm_ascend=image[2] if image[1] == "-ascend" else None)


def expected_facts(inventory: Inventory) -> dict[str, NodeFacts]:
    """By node, the versions that its last preflight saw, or else those that its image's tag names."""
    return {node.name: recall(node) or _named_by_image(node) for node in inventory.nodes}
