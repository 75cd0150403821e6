"""`yeto rl samples` and `rows`: what a run has answered."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import typer

from yeto import api
from yeto.cli.options import MaybeInventory, RunArgument, StepsOption, StoreOption
from yeto.cli.output import JsonOption, figure, print_json, say, show, table

app = typer.Typer()
SourceOption = Annotated[str | None, typer.Option(metavar="NAME", help="Only this data source's.")]
_SHOWN_ROWS = 50
_CELL_WIDTH = 48
_TRUTH_WIDTH = 200


@app.command()
def samples(
    run: RunArgument = None,
    store: StoreOption = None,
    node_inventory: MaybeInventory = None,
    step: Annotated[int | None, typer.Option(help="The default is the last, and all with --text or --row.")] = None,
    best: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only the N highest rewards.")] = None,
    worst: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only the N lowest rewards.")] = None,
    as_json: JsonOption = False,
    validation: Annotated[bool, typer.Option("--validation", help="The held-out rows' answers instead.")] = False,
    steps: StepsOption = None,
    text: Annotated[str | None, typer.Option("--text", help="Only answers with this text, in any case.")] = None,
    source: SourceOption = None,
    row: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only this row's.")] = None,
    min_reward: Annotated[float | None, typer.Option(metavar="X", help="Only rewards of at least X.")] = None,
    max_reward: Annotated[float | None, typer.Option(metavar="X", help="Only rewards of at most X.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only the first N.")] = None,
) -> None:
    """Show a step's prompts and answers, with their rewards and advantages, or search those of many steps.

    Example: yeto rl samples --text "sys.exit" --min-reward 1 --limit 5
    """
    from yeto.api.run_lookup import open_journal
    from yeto.api.sample_search import find_samples
    from yeto.report.samples import Search

    found = find_samples(
        open_journal(run, store, node_inventory),
        Search(text, source, row, min_reward, max_reward),
        step=step,
        steps=steps,
        best=best,
        worst=worst,
        limit=limit,
        validation=validation,
    )
    if as_json:
        print_json(list(found))
    elif not show_samples(found):
        say("No answer matches.")


def show_samples(samples: Iterable[dict[str, Any]]) -> int:
    """Print the samples, with a prompt once for those that follow each other. Returns their number."""
    shown = None
    count = 0
    for sample in samples:
        count += 1
        if (sample["step"], sample["row"], sample["prompt"]) != shown:
            shown = sample["step"], sample["row"], sample["prompt"]
            place = f"step {sample['step']}, row {sample['row']}"
            show(
                f"\n{place}, truth {_short(repr(sample['ground_truth']), _TRUTH_WIDTH)}, source {sample['data_source']}"
            )
            for message in sample["prompt"]:
                show(f"  {message['role']}: {_indented(message['content'])}")
        show("\n".join(_answer_lines(sample)))
    return count


def _indented(text: str, depth: int = 6) -> str:
    return text.replace("\n", "\n" + " " * depth)


def _score_text(sample: dict[str, Any]) -> str:
    if sample.get("side"):
        return str(sample["side"])
    if "format" in sample:
        return f"reward {sample['reward']:g}, in {sample['format']}"
    if "new_reward" in sample:
        return (
            f"reward {sample['reward']:g} -> {sample['new_reward']:g}, "
            f"advantage {sample['advantage']:+.2f} -> {sample['new_advantage']:+.2f}"
        )
    return f"reward {sample['reward']:g}, advantage {sample['advantage']:+.2f}"


def _answer_lines(sample: dict[str, Any]) -> list[str]:
    from yeto.report.samples import marks_of

    ending = marks_of(sample)
    if sample.get("chat"):
        return [f"  {_score_text(sample)}:{ending}", *_conversation_lines(sample["chat"], sample["prompt"])]
    return [f"  {_score_text(sample)}: {_indented(sample['answer'])}{ending}"]


def _conversation_lines(chat: list[dict[str, Any]], prompt: list[dict[str, Any]]) -> Iterator[str]:
    from yeto.report.conversations import branches, speaker

    for branch in branches(chat):
        if branch.title:
            yield f"    {branch.title}:"
        for number, message in branch.messages:
            is_prompt = not branch.title and number <= len(prompt) and not message["is_sampled"]
            if is_prompt and prompt[number - 1]["content"] == message["content"]:  # it stands above
                continue
            parts = [f"(thinks) {message['reasoning']}"] if message["reasoning"] else []
            parts += [message["content"]] if message["content"] else []
            parts += ["(image)"] * len(message["images"])
            parts += [f"calls {name}({arguments})" for name, arguments in message["calls"]]
            yield f"    {number:>3} {speaker(message)}: " + _indented("\n".join(parts), 10)


@app.command()
def rows(
    run: RunArgument = None,
    store: StoreOption = None,
    node_inventory: MaybeInventory = None,
    source: SourceOption = None,
    flag: Annotated[
        str | None,
        typer.Option(
            "--flag",
            metavar="FLAG",
            help="Only always_solved, never_solved or agree_against_truth. JSON then has each row's prompt and truth.",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show each row's record, and flag those that are always solved, never solved, or may have a wrong truth.

    Example: yeto rl rows my-run --flag agree_against_truth
    """
    from yeto.api.run_lookup import open_journal
    from yeto.exchange.prompts import StoredRows
    from yeto.report.samples import shown_truth

    records = api.rows(run, store=store, node_inventory=node_inventory, source=source, flag=flag)
    if as_json:
        print_json(records)
        return
    journal = open_journal(run, store, node_inventory)
    stored = StoredRows(journal.run, journal.refresh().spec.data)
    doubtful_first = sorted(records, key=lambda record: (not record["agreed_answer"], record["reward"]))
    lines = []
    for record in doubtful_first[:_SHOWN_ROWS]:
        row = stored[record["row"] - 1]
        flags = ", ".join(record["flags"])
        if record["agreed_answer"]:
            flags += f": {_short(record['agreed_answer'])}"
        figures = [record["groups"], *(figure(record[name], ".3f") for name in ("reward", "recent_reward"))]
        figures.append(figure(record["response_length"], ".0f"))
        prompt = row.messages[-1]["content"] if row.messages else ""
        texts = (_short(prompt), _short(shown_truth(row.ground_truth)), flags)
        lines.append((record["row"], record["data_source"], *figures, *texts))
    show(table(("ROW", "DATA SOURCE", "GROUPS", "REWARD", "RECENT", "LENGTH", "PROMPT", "TRUTH", "FLAGS"), lines))
    if len(records) > _SHOWN_ROWS:
        show(f"and {len(records) - _SHOWN_ROWS:,} more, which --json lists")
    counts = Counter(name for record in records for name in record["flags"])
    summary = "".join(f", {count:,} {name}" for name, count in sorted(counts.items()))
    show(f"{len(records):,} of the run's {journal.state.spec.data.rows:,} rows{summary}.")


def _short(value: object, width: int = _CELL_WIDTH) -> str:
    text = " ".join(str(value).split())
    return text if len(text) <= width else text[: width - 3] + "..."
