"""`yeto store`."""

from typing import TYPE_CHECKING, Annotated

import typer

from yeto.cli.output import JsonOption, print_json, say, show, table
from yeto.errors import BadInput, quoted

if TYPE_CHECKING:
    from yeto.store.base import Store

app = typer.Typer(help="Test and measure a store.", no_args_is_help=True)
Url = Annotated[
    str, typer.Argument(metavar="URL", help="file:///FOLDER, s3://BUCKET[/PREFIX] or oss://BUCKET[/PREFIX].")
]
Endpoint = Annotated[str | None, typer.Option(metavar="URL", help="The server.")]
Region = Annotated[str | None, typer.Option(metavar="NAME", help="The bucket's region.")]
Addressing = Annotated[str | None, typer.Option(metavar="STYLE", help="path, virtual or domain.")]
CredentialsFile = Annotated[str | None, typer.Option(metavar="FILE", help="An owner-only JSON file of keys.")]


def _open(
    url: str, endpoint: str | None, region: str | None, credentials_file: str | None, addressing: str | None
) -> "Store":
    from pydantic import ValidationError

    from yeto.api.run_lookup import store_address
    from yeto.config.store_address import StoreAccess
    from yeto.store.factory import open_store

    try:
        settings = {"endpoint": endpoint, "region": region, "credentials_file": credentials_file}
        access = StoreAccess.model_validate(settings | {"addressing": addressing})
    except ValidationError as failure:
        error = failure.errors()[0]
        raise BadInput(
            f"--{error['loc'][0]} {quoted(error['input'])} {error['msg'].removeprefix('Value error, ')}."
        ) from None
    return open_store(store_address(url, None).reached_by(access))


@app.command()
def check(
    url: Url,
    endpoint: Endpoint = None,
    region: Region = None,
    credentials_file: CredentialsFile = None,
    as_json: JsonOption = False,
    addressing: Addressing = None,
) -> None:
    """Test by behaviour that a store guarantees what a run needs.

    Example: yeto store check oss://rl-runs/glm --region cn-hangzhou
    """
    from yeto.store.guarantees import check_guarantees

    results = check_guarantees(_open(url, endpoint, region, credentials_file, addressing))
    passed = not any(guarantee.problem for guarantee in results)
    if as_json:
        print_json({"ok": passed, "checks": results})
    else:
        show(
            table(
                ("CHECK", "RESULT"),
                (
                    (guarantee.name, f"FAILED: {guarantee.problem}" if guarantee.problem else "ok")
                    for guarantee in results
                ),
            )
        )
        for warning in filter(None, (guarantee.warning for guarantee in results)):
            say(f"warning: {warning}")
    raise typer.Exit(0 if passed else 1)


@app.command()
def bench(
    url: Url,
    endpoint: Endpoint = None,
    region: Region = None,
    credentials_file: CredentialsFile = None,
    mib: Annotated[int, typer.Option(min=1, max=1 << 20, help="The large file's size.")] = 256,
    as_json: JsonOption = False,
    addressing: Addressing = None,
) -> None:
    """Measure a store's latency and throughput from this machine.

    Example: yeto store bench s3://rl-runs --mib 1024
    """
    from yeto.store.bench import measure

    results = measure(_open(url, endpoint, region, credentials_file, addressing), mib)
    if as_json:
        print_json(results)
    else:
        (show(table(("FIGURE", "VALUE"), ((name, f"{value:.1f}") for name, value in results.items()))))
