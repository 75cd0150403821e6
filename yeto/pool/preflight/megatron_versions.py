"""Whether a trainer's nodes have what the Megatron back end needs. Pure functions."""

from collections.abc import Iterator, Sequence

from yeto.hardware.versions import series
from yeto.pool.preflight.node_checks import Finding, NodeReport

LOWEST = (0, 16)
_PACKAGES = ("megatron-core", "mindspeed", "transformer-engine")
_INSTALL_MINDSPEED = "Install MindSpeed's branch core_r0.16.0, with the Megatron-LM of the same number."


def _node_problems(report: NodeReport) -> Iterator[Finding]:
    node = report.node
    megatron = report.seen.packages.get("megatron-core")
    mindspeed = report.seen.packages.get("mindspeed")
    fix = f"Use its vendor's training image, or run there `{node.python or 'python3'} -m pip install megatron-core`."
    if node.family == "npu":
        fix = _INSTALL_MINDSPEED
    elif node.is_local and node.family == "cpu":
        fix = "Install yeto's `megatron` extra."
    if megatron is None:
        yield "software", f"Its Python has no megatron-core, which `trainer.backend: megatron` needs. {fix}"
    elif series(megatron) < LOWEST:
        yield "software", f"Its megatron-core is {megatron}, and yeto needs 0.16 or later. {fix}"
    elif node.family == "npu" and mindspeed is None:
        yield "software", f"Its Python has no mindspeed, without which Megatron does not run on Ascend. {fix}"
    elif node.family == "npu" and mindspeed and series(mindspeed) != series(megatron):
        yield "versions", f"Its mindspeed is {mindspeed}, which does not patch its megatron-core {megatron}. {fix}"


def check_megatron(reports: Sequence[NodeReport]) -> None:
    """`reports` are of the trainer's nodes that answered."""
    for report in reports:
        report.add(_node_problems(report))
        packages = report.seen.packages
        if report.node.family in ("cuda", "ppu") and "transformer-engine" not in packages:
            report.warnings.append(
                "Its Python has no transformer-engine, so Megatron computes one expert at a time, which is slow."
            )
        first = reports[0]
        for name in _PACKAGES:
            ours = packages.get(name, "absent")
            theirs = first.seen.packages.get(name, "absent")
            if ours != theirs:
                problem = f"Its {name} is {ours}, and that of {first.node.name} in the same island is {theirs}."
                report.add([("versions", f"{problem} Give them the same environment or image.")])
