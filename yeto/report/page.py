"""One HTML file that needs nothing else."""

import contextlib
import importlib.resources
from pathlib import Path

import jinja2

from yeto.config.secret_options import without_secret_options
from yeto.errors import YetoError
from yeto.exchange.journal.journal import Journal
from yeto.exchange.journal.launch import Launch
from yeto.report.charts import History, figures
from yeto.report.conversations import branches, speaker
from yeto.report.gains import Gain, gains, score_text
from yeto.report.recoveries import recoveries
from yeto.report.samples import Sample, marks_of, read_samples
from yeto.report.status import read_status

_SHOWN = 4


def _best_and_worst(journal: Journal) -> list[Sample]:
    with contextlib.suppress(YetoError):  # there may be no step yet, or its samples may be damaged
        samples = sorted(read_samples(journal, None), key=lambda sample: -sample.reward)
        return samples[:_SHOWN] + samples[_SHOWN:][-_SHOWN:]
    return []


def _last_gains(journal: Journal) -> tuple[int, list[Gain]]:
    """The last step that was validated, and its gains."""
    state = journal.state
    step = max(state.last_validations.values(), default=state.trained_steps)
    return step, gains(journal.run, state.spec, step, [state.spec.judged_format, *state.spec.served_formats])


def _settings_text(spec: Launch) -> str:
    shown = spec.model_copy(update={"job": without_secret_options(spec.job)})  # an earlier yeto stored them
    return shown.model_dump_json(indent=2, include={"job", "inventory", "versions", "yeto_version"})


def render_page(journals: list[Journal]) -> str:
    histories = list(map(History.read, journals))
    runs = [
        {
            "status": read_status(journal),
            "job": journal.state.spec.job,
            "settings": _settings_text(journal.state.spec),
            "recoveries": recoveries(history.records),
            "gains": _last_gains(journal),
            "samples": _best_and_worst(journal),
        }
        for journal, history in zip(journals, histories, strict=True)
    ]
    library = importlib.resources.files("plotly").joinpath("package_data/plotly.min.js").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True).from_string(
        Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    )
    helpers = {"score_text": score_text, "branches": branches, "speaker": speaker, "marks_of": marks_of, "vars": vars}
    return template.render(runs=runs, figures=figures(histories), library=library, **helpers)
