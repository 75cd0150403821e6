"""`yeto rl plan`."""

from typing import Annotated, Any

import typer

from yeto.cli.options import InventoryOption, JobOption, SetOption
from yeto.cli.output import JsonOption, duration, print_json, say, show, size, table
from yeto.errors import YetoError


def plan(
    node_inventory: InventoryOption,
    job: JobOption = None,
    overrides: SetOption = None,
    verl: Annotated[bool, typer.Option("--verl", help="Print the plan as verl's FSDP2 overrides.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Estimate a job's memory, transfers and cost, from the model's config.json alone. It dials no node.

    Example: yeto rl plan --node-inventory nodes.yaml --set model=Qwen/Qwen3-30B-A3B
    """
    from yeto.config.inventory import load_inventory
    from yeto.config.job_file import load_job
    from yeto.plan.report import make_plan, verl_overrides
    from yeto.pool.home import cache_folder

    inventory = load_inventory(node_inventory)
    settings = load_job(job or inventory.job, overrides or ())
    found = make_plan(inventory, settings, cache_folder() / "censuses")
    if verl:
        found["verl"] = verl_overrides(found, inventory, settings)
    for warning in found["warnings"]:
        say(f"warning: {warning}")
    if as_json:
        print_json(found)
        raise typer.Exit(0 if found["fits"] else 1)
    show("\n".join(found["verl"]) if verl else _text(found, settings.model))
    if not found["fits"]:
        raise YetoError("\n".join(f"{inventory.path}: {problem}" for problem in found["problems"]))


def _terms(terms: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:g}" for name, value in terms.items() if value)


def _text(found: dict[str, Any], model: str) -> str:
    chosen = found["modes"][found["offload"]]
    checkpoint = found["checkpoint"]
    modes = [
        (
            name,
            mode["device_gib"] or None,
            mode["host_gib"],
            ("yes, chosen" if mode is chosen else "yes") if mode["fits"] else "no",
        )
        for name, mode in found["modes"].items()
    ]
    columns = (
        "name",
        "format",
        "replicas",
        "cards_per_replica",
        "weights_gib",
        "cache_gib",
        "longest_sequences",
        "disk_gib",
    )
    header = ("SAMPLER", "FORMAT", "REPLICAS", "CARDS EACH", "WEIGHTS GiB", "KV CACHE GiB", "SEQUENCES", "DISK GiB")
    lines = [
        f"{model}: {found['parameters']:,} parameters, {found['trained_parameters']:,} trained, "
        f"on {found['ranks']} ranks, in micro-batches of {found['micro_batch_tokens']:,} tokens",
        "",
        table(("OFFLOAD", "CARD GiB", "HOST GiB", "FITS"), modes),
        *([f"GiB on a card: {_terms(chosen['device'])}"] if chosen["device"] else []),
        f"GiB on the host, for each rank: {_terms(chosen['host_per_rank'])}",
        "",
        table(header, ([sampler.get(column) for column in columns] for sampler in found["samplers"])),
        "",
        "A release's files: "
        + ", ".join(f"{size(byte_count)} in {format}" for format, byte_count in found["release_bytes"].items()),
        f"A checkpoint: {size(checkpoint['bytes'])}, about {duration(checkpoint['seconds'])} in the background; "
        f"{checkpoint['store_gib']:g} GiB in the store",
        f"Disk on a trainer node: {found['trainer_disk_gib']:g} GiB",
    ]
    return "\n".join(lines + ([f"Price: {found['price_per_hour']:g} an hour"] if found["price_per_hour"] else []))
