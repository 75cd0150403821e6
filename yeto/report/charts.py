"""Runs as Plotly figures, in plain dicts."""

import html
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from yeto.exchange.journal.entries import End, Entry, Exclude, JournalRecord, Launch, Start
from yeto.exchange.journal.journal import Journal
from yeto.exchange.metrics import Metrics, read_metrics
from yeto.exchange.validation.comparisons import is_same_basis, validations_with_bases

Figure = dict[str, Any]
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_CURVES = {
    "Reward": "reward/mean",
    "Loss": "sft/loss",
    "KL to the teacher": "distill/kl",
    "KL from sampler to trainer": "rollout_corr/kl",
    "Entropy": "actor/entropy",
    "Tokens in an answer": "response_length/mean",
    "Tokens a second on each card": "perf/throughput",
    "Bytes in a release": "release/bytes",
}
_WITHOUT_REWARD = {"sft/loss", "distill/kl"}
"""A run with one of these may lack the usual curves, and any other lacks these."""


@dataclass(frozen=True)
class History:
    name: str
    metrics: list[Metrics]
    validations: list[dict[str, object]]
    records: list[JournalRecord]

    @classmethod
    def read(cls, journal: Journal) -> "History":
        state = journal.refresh()
        metrics = read_metrics(journal.run, state.own_steps)
        return cls(
            journal.run.name, metrics, validations_with_bases(journal.run), list(journal.history(range(state.entries)))
        )


def _text(value: str) -> str:
    """Plotly reads tags and templates in its labels."""
    return html.escape(value, quote=False).replace("%{", "% {")


def _figure(title: str, traces: list[Figure], x: str = "step", **layout: Any) -> Figure:
    frame = {
        "margin": {"l": 50, "r": 15, "t": 10, "b": 40},
        "showlegend": len(traces) > 1,
        "legend": {"orientation": "h", "y": 1.15},
    }
    axes = {"xaxis": {"title": {"text": x}}, "yaxis": {"rangemode": "tozero"}}
    return {"title": title, "data": traces, "layout": frame | axes | layout}


def _line(name: str, colour: str, points: list[tuple[Any, Any]], **style: str) -> Figure:
    mode = "lines+markers" if len(points) < 50 else "lines"
    return {
        "name": _text(name),
        "mode": mode,
        "line": {"color": colour, **style},
        "x": [x for x, _ in points],
        "y": [y for _, y in points],
    }


def _islands_ended_by(entry: Entry, running: list[str]) -> list[str]:
    if isinstance(entry, Start):
        return [entry.island] if entry.island in running else []
    if isinstance(entry, End) or (isinstance(entry, Launch) and not entry.kept):
        return running
    return []


def _timeline(run: History, colour: str) -> list[Figure]:
    """A bar for each start of an island, and a cross at each fault."""
    bars = []
    crosses = []
    running_since: dict[str, float] = {}
    for record in run.records:
        entry = record.entry
        minute = (record.time - run.records[0].time) / 60
        for island in _islands_ended_by(entry, list(running_since)):
            bars.append((island, running_since.pop(island), minute))
        if isinstance(entry, Start) and entry.nodes:
            running_since[entry.island] = minute
        if isinstance(entry, Start | Exclude) and entry.fault:
            crosses.append((entry.island if isinstance(entry, Start) else entry.node, minute, entry.fault.what))
    bars += [(island, start, minute) for island, start in running_since.items()]

    bar_trace = {
        "type": "bar",
        "orientation": "h",
        "name": "",
        "marker": {"color": colour, "line": {"color": "white", "width": 2}},
        "y": [_text(f"{run.name}: {island}") for island, _, _ in bars],
        "base": [start for _, start, _ in bars],
        "x": [end - start for _, start, end in bars],
    }
    fault_trace = {
        "mode": "markers",
        "name": "fault",
        "marker": {"symbol": "x", "size": 12, "color": "black"},
        "y": [_text(f"{run.name}: {place}") for place, _, _ in crosses],
        "x": [minute for _, minute, _ in crosses],
        "hovertext": [_text(what) for _, _, what in crosses],
    }
    return [bar_trace, fault_trace]


def figures(runs: list[History]) -> list[Figure]:
    coloured = [(run, _COLOURS[number % len(_COLOURS)]) for number, run in enumerate(runs)]
    recorded = {name for run in runs for record in run.metrics for name in record}
    charts = [
        _figure(
            title,
            [
                _line(run.name, colour, [(record["step"], record.get(name)) for record in run.metrics])
                for run, colour in coloured
            ],
        )
        for title, name in _CURVES.items()
        if name in recorded or not (name in _WITHOUT_REWARD or recorded & _WITHOUT_REWARD)
    ]
    held_out = []
    for run, colour in coloured:
        curves = defaultdict(list)
        bases = list(dict.fromkeys(str(record["basis"]) for record in run.validations))
        for record in run.validations:
            # Scores of other rows, or by another reward, get a curve of their own.
            number = next(at for at, basis in enumerate(bases) if is_same_basis(basis, str(record["basis"])))
            suffix = f", other rows or reward ({number})" if number else ""
            curves[f"{run.name}, {record['data_source']}, {record['format']}{suffix}"].append(
                (record["release"], record.get("reward", record.get("loss")))
            )
        held_out += [
            _line(name, colour, points, dash=("solid", "dash", "dot")[at % 3])
            for at, (name, points) in enumerate(curves.items())
        ]
    if held_out:
        measure = "Loss" if "sft/loss" in recorded else "Reward"
        charts.insert(1, _figure(f"{measure} on held-out rows", held_out, showlegend=True))
    traces = [trace for run, colour in coloured for trace in _timeline(run, colour)]
    layout = {"showlegend": False, "barmode": "overlay", "yaxis": {"automargin": True, "type": "category"}}
    return [*charts, _figure("Islands and their faults", traces, "minutes", **layout)]
