"""From a job's data files to the rows that are stored, with a count of those that are left out."""

import heapq
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from yeto.config.job import Job
from yeto.errors import BadInput, quoted, some
from yeto.exchange.prompts import EncodedRows, ImageSpool, Row
from yeto.tasks.dataset import RowFields, RowReader, data_files
from yeto.tasks.lengths import TemplateRefuses, TokenCounter
from yeto.tasks.rewards import reward_for, selection


@dataclass
class Data:
    rows: EncodedRows = field(default_factory=EncodedRows)
    held_out: EncodedRows | None = None
    images: ImageSpool = field(default_factory=ImageSpool)
    left_out: Counter[str] = field(default_factory=Counter)
    """By the reason."""
    trials: dict[str, Row] = field(default_factory=dict)
    """The first row for each reward."""
    first_with_images: str | None = None


def prepare_data(job: Job, token_counter: TokenCounter | None) -> Data:
    data = Data(held_out=EncodedRows() if job.validates else None)
    # Each row draws a random number. A heap keeps the rows with the highest draws, and they are held out.
    chance = random.Random(job.seed)
    hold_out = job.validation.hold_out
    held: list[tuple[float, int, RowFields]] = []
    for number, row in enumerate(_usable(job, job.data, token_counter, data, "")):
        if not hold_out:
            data.rows.add(row)
        elif len(held) < hold_out:
            heapq.heappush(held, (chance.random(), number, row))
        else:
            _, _, displaced = heapq.heappushpop(held, (chance.random(), number, row))
            data.rows.add(displaced)
    if not data.rows.dataset.rows:
        raise BadInput(f"{some(data_files(job.data))}: validation.hold_out takes all {len(held):,} rows. Lower it.")

    if data.held_out and job.validation.data:
        for row in _usable(job, job.validation.data, token_counter, data, "held out, and "):
            data.held_out.add(row)
    elif data.held_out:
        for _, _, row in sorted(held, key=lambda entry: entry[1]):
            data.held_out.add(row)
    return data


def _usable(
    job: Job, names: str | Sequence[str], token_counter: TokenCounter | None, data: Data, label: str
) -> Iterator[RowFields]:
    reader = RowReader(job.prompts, data.images)
    table = selection(job)
    sources = set()
    any_usable = False
    too_long = f"{label}longer than rollout.max_prompt_tokens, {job.rollout.max_prompt_tokens}"
    files = data_files(names)
    for path in files:
        for place, row in reader.read(path):
            source = row["data_source"]
            if source not in sources:
                if table and source not in table:
                    raise BadInput(
                        f"{place}: the data_source {quoted(source)} selects no reward; {some(table, 8)} do. "
                        "Name one reward for all rows, or add this source under `reward`."
                    )
                sources.add(source)
                data.trials.setdefault(reward_for(job, source), Row.model_validate(row))
            if "images" in row:
                data.first_with_images = data.first_with_images or place
            try:
                if token_counter and token_counter.is_too_long(row["messages"]):
                    data.left_out[too_long] += 1
                    continue
            except TemplateRefuses as refusal:
                raise BadInput(f"{place}: the model's chat template refuses these messages: {refusal}") from None
            any_usable = True
            yield row
    if not any_usable:
        raise BadInput(f"{some(files)}: every prompt is {too_long.removeprefix(label)}. Raise that.")
