"""A run's status and a preflight's findings, as text."""

from typing import TYPE_CHECKING

from yeto.cli.output import duration, size, table

if TYPE_CHECKING:
    from yeto.pool.checks import NodeReport
    from yeto.pool.survey import Survey
    from yeto.report.status import Status


def progress_text(status: "Status") -> str:
    parts = [f"step {status.step}/{status.steps}"]
    parts += [] if status.reward is None else [f"reward {status.reward:.3f}"]
    parts += [f"{status.seconds_per_step:.1f} s/step"] if status.seconds_per_step else []
    parts += [f"{duration(status.seconds_left)} left"] if status.seconds_left else []
    return "  ".join(parts)


def status_text(status: "Status") -> str:
    rows = [
        (
            each.name,
            each.role,
            each.state,
            each.format,
            each.release,
            each.unmerged,
            each.restarts,
            len(each.pids),
            each.waiting_for,
        )
        for each in status.islands
    ]
    lines = [f"{status.run}: {status.state}  {progress_text(status)}"]
    lines += [f"waiting for {status.waiting_for}"] if status.waiting_for else []
    lines += [f"{status.dropped} prompts dropped; `yeto rl logs` gives the reasons"] if status.dropped else []
    lines += [
        "",
        table(("ISLAND", "ROLE", "STATE", "FORMAT", "RELEASE", "UNMERGED", "RESTARTS", "PROCESSES", "WAITS FOR"), rows),
    ]
    lines += [f"{each.name}: {each.problem}" for each in status.islands if each.problem]
    return "\n".join(lines + (["", status.reason] if status.reason else []))


def _row(report: "NodeReport") -> tuple[object, ...]:
    node, probe = report.node, report.probe
    verdict = "FAILED" if report.problems else "warning" if report.warnings else "ok"
    roles = "+".join(dict.fromkeys(share.role for share in node.shares))
    if probe is None:
        return node.name, roles, node.family, None, None, None, None, verdict
    cards = (
        f"{len(report.cards)} x {report.cards[0].model}"
        if report.cards
        else f"{probe.cores} cores"
        if node.family == "cpu"
        else None
    )
    software = ", ".join(f"{name} {version}" for name, version in probe.versions.items())
    return (
        node.name,
        roles,
        node.family,
        cards,
        f"{probe.memory_bytes / 2**30:.0f} GiB",
        size(probe.free_bytes),
        software,
        verdict,
    )


def preflight_text(survey: "Survey") -> str:
    lines = [
        table(
            ("NODE", "ROLE", "FAMILY", "CARDS", "MEMORY", "FREE DISK", "SOFTWARE", "RESULT"),
            map(_row, survey.reports.values()),
        )
    ]
    lines += [f"warning: {name}: {warning}" for name, report in survey.reports.items() for warning in report.warnings]
    for island, rate in survey.bandwidths.items():
        lines.append(
            f"{island}: the all-reduce is right"
            + (f", at {rate:.2f} GB/s of bus bandwidth" if rate else ", on its one rank")
        )
    return "\n".join(lines)
