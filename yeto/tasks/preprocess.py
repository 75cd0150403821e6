"""From a job's data files to the rows that are stored, with a count of those that are left out."""

import functools
import heapq
import itertools
import random
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from yeto.config.job import Job
from yeto.errors import BadInput, quoted, some
from yeto.exchange.prompts import EncodedRows, ImageSpool, Row
from yeto.tasks.built_in import BUILT_IN, truth_problem
from yeto.tasks.dataset import READER_VERSION, RowFields, RowReader, data_files
from yeto.tasks.lengths import TemplateRefuses, TokenCounter
from yeto.tasks.rewards import reward_for, selection

COPIES = "copies of held-out prompts"
_MOST_TRIALS = 32
_ROWS_NAMED = 10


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
    first_of_sources: dict[str, Row] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    reader_version: int = READER_VERSION

    @property
    def rows_to_try(self) -> list[Row]:
        """One of each source, and of each reward."""
        return list(({row.data_source: row for row in self.trials.values()} | self.first_of_sources).values())


def prepare_data(job: Job, token_counter: TokenCounter | None) -> Data:
    data = Data(held_out=EncodedRows() if job.validates else None)
    # Each row draws a random number. A heap keeps the rows with the highest draws, and they are held out.
    chance = random.Random(job.seed)
    hold_out = job.validation.hold_out
    held: list[tuple[float, int, RowFields]] = []
    trained_prompts = array("q")  # hashes, since there may be millions
    for number, row in enumerate(_usable(job, job.data, token_counter, data, "")):
        if len(held) < hold_out:
            heapq.heappush(held, (chance.random(), number, row))
            continue
        trained = heapq.heappushpop(held, (chance.random(), number, row))[2] if hold_out else row
        data.rows.add(trained)
        if job.validates:
            trained_prompts.append(hash(_prompt_of(trained)))

    if data.held_out:
        held_rows: Iterable[RowFields] = [row for _, _, row in sorted(held, key=lambda entry: entry[1])]
        if job.validation.data:
            held_rows = _usable(job, job.validation.data, token_counter, data, "held out, and ")
        held_prompts = set()
        for row in held_rows:
            data.held_out.add(row)
            held_prompts.add(_prompt_of(row))
        hashes = set(map(hash, held_prompts))
        copies = sum(prompt in hashes for prompt in trained_prompts)
        if copies and job.validation.data:
            data.warnings.append(
                f"{copies:,} training rows have a prompt of validation.data, which flatters its scores."
            )
        elif copies:
            _leave_out_copies(data, held_prompts)
    if not data.rows.dataset.rows:
        raise BadInput(f"{some(data_files(job.data))}: validation.hold_out takes all {len(held):,} rows. Lower it.")
    return data


def _prompt_of(row: RowFields) -> tuple[str, ...]:
    return (*(message["content"] for message in row["messages"]), *row.get("images", ()))


def _leave_out_copies(data: Data, held_prompts: set[tuple[str, ...]]) -> None:
    kept = EncodedRows()
    for row in data.rows.decoded():
        if _prompt_of(row) in held_prompts:
            data.left_out[COPIES] += 1
        else:
            kept.add(row)
    data.rows = kept


def _built_in_for(job: Job, source: str) -> str | None:
    """None for a user's reward. A source that selects none is refused later."""
    table = selection(job)
    name = (table.get(source, "") if table else str(job.reward)).lower()
    return name if name in BUILT_IN else None


def _note_source(job: Job, data: Data, place: str, row: RowFields) -> None:
    source = row["data_source"]
    table = selection(job)
    if table and source not in table:
        raise BadInput(
            f"{place}: the data_source {quoted(source)} selects no reward; {some(table, 8)} do. "
            "Name one reward for all rows, or add this source under `reward`."
        )
    first = Row.model_validate(row)
    data.trials.setdefault(reward_for(job, source), first)
    if len(data.first_of_sources) < _MOST_TRIALS:
        data.first_of_sources.setdefault(source, first)


def _usable(
    job: Job, names: str | Sequence[str], token_counter: TokenCounter | None, data: Data, label: str
) -> Iterator[RowFields]:
    built_in_for = functools.cache(functools.partial(_built_in_for, job))
    reader = RowReader(job.prompts, data.images, lambda source: built_in_for(source) is not None)
    sources = set()
    any_usable = False
    bad_truths: list[str] = []
    too_long = f"{label}longer than rollout.max_prompt_tokens, {job.rollout.max_prompt_tokens}"
    files = data_files(names)
    for place, row in itertools.chain.from_iterable(map(reader.read, files)):
        source = row["data_source"]
        if source not in sources:
            _note_source(job, data, place, row)
            sources.add(source)
        reward = built_in_for(source)
        problem = truth_problem(reward, row["ground_truth"]) if reward else None
        if problem:
            bad_truths.append(f"{place}: the answer {quoted(row['ground_truth'])} {problem}, for the reward {reward}.")
        if "images" in row:
            data.first_with_images = data.first_with_images or place
        try:
            if token_counter and token_counter.is_too_long(row["messages"]):
                data.left_out[too_long] += 1
                continue
        except TemplateRefuses as refusal:
            raise BadInput(f"{place}: the model's chat template refuses these messages: {refusal}") from None
        special = token_counter and token_counter.special_token_in(row["messages"])
        if special:
            reader.warnings.setdefault(
                f"a prompt spells the special token {special}, which the model will take for a real one", place
            )
        any_usable = True
        yield row
    data.warnings += [f"{place}: {warning}." for warning, place in reader.warnings.items()]
    if bad_truths:
        more = [f"So it is in {len(bad_truths) - _ROWS_NAMED:,} more rows."] if bad_truths[_ROWS_NAMED:] else []
        fix = "Write each as a plain number, such as 3.5 or -7, or use a reward of your own."
        raise BadInput("\n".join([*bad_truths[:_ROWS_NAMED], *more, fix]))
    if not any_usable:
        raise BadInput(f"{some(files)}: every prompt is {too_long.removeprefix(label)}. Raise that.")
