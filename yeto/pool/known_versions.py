"""The engines' versions that the last preflight saw, so that a dry run shows the commands that a launch would run."""

import contextlib
import hashlib
import os
from pathlib import Path

from yeto.config.nodes import Node
from yeto.exchange.records import Malformed, Record, decode
from yeto.plan.commands import NodeFacts
from yeto.pool.home import state_folder
from yeto.pool.probing import NodeInfo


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
        scratch = file.with_suffix(f".{os.getpid()}")
        scratch.write_bytes(versions.encode())
        scratch.replace(file)


def recall(node: Node) -> NodeFacts | None:
    try:
        versions = decode(_Versions, _file(node).read_bytes(), node.name)
    except (OSError, Malformed):
        return None
    return NodeFacts(vllm=versions.vllm, vllm_ascend=versions.vllm_ascend)
