"""`yeto rl eval`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from yeto import api
from yeto.cli.options import InventoryOption, JobOption, KeptStepOption, SetOption, StoreOption
from yeto.cli.output import JsonOption, figure, print_json, say, show, table

_COLUMNS = {
    "REWARD": "reward/mean",
    "STANDARD ERROR": "reward/standard_error",
    "ROWS": "rows",
    "ANSWERS": "answers",
    "FAILED": "failed",
    "DROPPED": "dropped",
    "LEFT OUT": "left_out",
}


def evaluate(
    node_inventory: InventoryOption,
    job: JobOption = None,
    model: Annotated[
        str | None, typer.Option(metavar="DIR", help="A folder or a hub name. The default is the job's model.")
    ] = None,
    format: Annotated[
        str | None,
        typer.Option("--format", metavar="FORMAT", help="bf16, fp8, w8a8 or w4a8. By default, as it was trained."),
    ] = None,
    store: StoreOption = None,
    overrides: SetOption = None,
    as_json: JsonOption = False,
    run: Annotated[
        str | None, typer.Option("--run", metavar="RUN", help="Score that run's weights, by default with its own job.")
    ] = None,
    step: KeptStepOption = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the answers, as JSON Lines.")] = None,
) -> None:
    """Score a model on the job's validation rows, or else on its data, with the samplers alone.

    Example: yeto rl eval --node-inventory nodes.yaml --model trained/
    """
    result = api.evaluate(
        node_inventory,
        job=job,
        model=model,
        format=format,
        store=store,
        overrides=overrides or (),
        progress=say,
        run=run,
        step=step,
        output=output,
    )
    if as_json:
        print_json(result)
        return
    scores: list[tuple[str, dict[str, Any]]] = list(result["data_sources"].items())
    if len(scores) > 1:
        scores.append(("all", result))
    rows = [[source, *(figure(values[key]) for key in _COLUMNS.values())] for source, values in scores]
    show(table(["DATA SOURCE", *_COLUMNS], rows))
    others = [key.removesuffix("/mean") for key in result if key.endswith("/mean") and key != "reward/mean"]
    rows = [[name, figure(result[f"{name}/mean"]), figure(result[f"{name}/standard_error"])] for name in others]
    show(table(["MEASURE", "MEAN", "STANDARD ERROR"], rows))
    show(f"The answers are in {output or result['stored_at']}.")
