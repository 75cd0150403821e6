"""A run's status and a preflight's findings, as text."""

from typing import TYPE_CHECKING

from yeto.cli.output import duration, figure, size, table

if TYPE_CHECKING:
    from yeto.exchange.metrics import Metrics
    from yeto.pool.checks import NodeReport
    from yeto.pool.pool_state import Survey
    from yeto.report.status import IslandStatus, Status

_BARS = "▁▂▃▄▅▆▇█"
_SHOWN_ISLANDS = 10


def progress_text(status: "Status") -> str:
    parts = [f"step {status.step}/{status.steps}"]
    parts += [] if status.reward is None else [f"reward {status.reward:.3f}"]
    parts += [f"{status.seconds_per_step:.1f} s/step"] if status.seconds_per_step else []
    parts += [f"{duration(status.seconds_left)} left"] if status.seconds_left else []
    return "  ".join(parts)


def pairs_text(record: "Metrics") -> str:
    """As verl's console logger writes a step."""
    return " - ".join(f"{name}:{figure(value, '.6g')}" for name, value in record.items() if value is not None)


def validation_text(record: dict[str, object]) -> str:
    scores = ", ".join(
        f"{name} {figure(value, '.3f')}" for name, value in record.items() if name.startswith(("reward", "pass@"))
    )
    return (
        f"validation of release {record['release']} in {record['format']}, "
        f"{record['rows']} rows of {record['data_source']}: {scores}"
    )


def _trend(values: list[float]) -> str:
    low, span = min(values), max(values) - min(values) or 1
    return (
        f"reward {values[0]:.3f} {''.join(_BARS[round((each - low) / span * 7)] for each in values)} {values[-1]:.3f}"
    )


def _island_row(each: "IslandStatus", grid: str | None) -> tuple[object, ...]:
    return (
        each.name,
        each.state,
        f"{each.cards} {each.family}",
        each.format or f"{grid or 'no'} grid",
        each.release,
        figure(each.groups_per_s, ".3g"),
        figure(each.idle_share, ".0%"),
        figure(each.swap_share, ".0%"),
        figure(each.kl, ".3f"),
        f"{each.backlog} ({each.unmerged} in)" if each.format else None,
        each.restarts,
        each.waiting_for,
    )


def status_text(status: "Status") -> str:
    """One screen, however many islands there are. Those in trouble come first."""
    islands = sorted(
        status.islands, key=lambda each: (each.role != "trainer", each.state == "running" and not each.problem)
    )
    lines = [
        f"{status.run}: {status.state}  {progress_text(status)}" + (f"  cost {status.cost:,.2f}" if status.cost else "")
    ]
    lines += [_trend(status.reward_trend)] if len(status.reward_trend) > 1 else []
    lines += map(validation_text, status.validation[:3])
    lines += [f"waiting for {status.waiting_for}"] if status.waiting_for else []
    header = (
        "ISLAND",
        "STATE",
        "CARDS",
        "FORMAT",
        "RELEASE",
        "GROUPS/S",
        "IDLE",
        "SWAP",
        "KL",
        "BACKLOG",
        "RESTARTS",
        "WAITS FOR",
    )
    lines += ["", table(header, (_island_row(each, status.grid) for each in islands[:_SHOWN_ISLANDS]))]
    lines += [f"and {len(islands) - _SHOWN_ISLANDS} more, which --json lists"] if len(islands) > _SHOWN_ISLANDS else []
    notes = [status.limit, *(f"warning: {each}" for each in status.warnings), status.reason]
    notes += (
        [f"{status.dropped} prompts were dropped or filtered; `yeto rl logs` has the drops' reasons."]
        if status.dropped
        else []
    )
    notes += [f"{each.name}: {each.problem}" for each in islands[:_SHOWN_ISLANDS] if each.problem]
    notes += [f"without {node}: {why}" for node, why in list(status.excluded.items())[:3]]
    if (fault := status.last_fault) and fault.node not in status.excluded and not status.reason:
        notes.append(f"last fault: {fault.what} {fault.remedy}".strip())
    return "\n".join([*lines, *([""] if any(notes) else []), *filter(None, notes)])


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
