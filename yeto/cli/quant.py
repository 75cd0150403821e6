"""`yeto quant`."""

import importlib.util
import re
import signal
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer

from yeto.cli.output import JsonOption, byte_progress, print_json, say, show, size, table
from yeto.errors import BadInput, quoted, some

app = typer.Typer(help="Convert, compare and measure checkpoints.", no_args_is_help=True)
Scheme = Enum("Scheme", {name: name for name in ("w4a8", "w8a8", "fp8")})  # type: ignore[misc]
Divide = Enum("Divide", {name: name for name in ("fp32", "bf16")})  # type: ignore[misc]

Source = Annotated[str, typer.Argument(metavar="SRC", help="An unquantized checkpoint: a folder or a hub name.")]
SchemeOption = Annotated[
    Scheme | None, typer.Option(case_sensitive=False, help="The default is the template's, or w4a8.")
]
DivideOption = Annotated[Divide, typer.Option(case_sensitive=False, help="bf16 equals compressed-tensors bit for bit.")]
TemplateOption = Annotated[
    str | None, typer.Option(metavar="DIR", help="Take the layout from this quantized checkpoint.")
]
AwqOption = Annotated[Path | None, typer.Option(metavar="DIR", help="Fold in the factors of this folder.")]
TextOption = Annotated[
    Path, typer.Option("--text", "--data", metavar="FILE", help="Plain text, or a data file of prompts and answers.")
]
TokensOption = Annotated[int, typer.Option(min=2, help="How many of the text's tokens to use.")]
_DIFFERENCES_SHOWN = 50
_KINDS_SHOWN = 8


def _require_train_extra(command: str) -> None:
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise BadInput(
            f"`yeto quant {command}` runs the model, and needs torch and transformers. Install yeto's `train` extra."
        )


@app.command()
def requant(
    source: Source,
    destination: Annotated[Path, typer.Argument(metavar="DST", help="A new or empty folder, or one to resume.")],
    scheme: SchemeOption = None,
    template: TemplateOption = None,
    awq: AwqOption = None,
    divide: DivideOption = Divide["fp32"],
    shard: Annotated[str | None, typer.Option(metavar="I/N", help="Write only share I of N of the files.")] = None,
    finalize: Annotated[bool, typer.Option("--finalize", help="Check every share's files, and complete DST.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Convert a checkpoint to compressed-tensors W4A8 or W8A8.

    Example: yeto quant requant trained/ trained-w4a8/
    """
    from yeto.quant import convert

    share = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", shard or "")
    if shard is not None and not share:
        raise BadInput(f"--shard {quoted(shard)}: write I/N, such as 0/4.")
    with byte_progress() as progress:
        done = convert.requant(
            source,
            destination,
            scheme=scheme.value if scheme else None,
            template=template,
            awq=awq,
            divide=divide.value,
            shard=(int(share[1]), int(share[2])) if share else None,
            finalize=finalize,
            progress=progress,
            warn=lambda text: say(f"warning: {text}"),
        )
    if as_json:
        print_json(done)
        return
    if done.carried:
        show("\n  ".join([f"Carried over from the template, {len(done.carried)} tensors:", *done.carried]))
    if done.files_resumed:
        show(f"Kept from an earlier try: {some(done.files_resumed)}.")
    if not finalize:
        rate = size(done.bytes_written / done.seconds)
        show(f"Wrote {len(done.files_written)} files, {size(done.bytes_written)}, in {done.seconds:.1f} s ({rate}/s).")
    if done.coverage:
        for verb, kinds in (("Quantized", done.coverage.quantized), ("Left", done.coverage.left)):
            show(f"{verb} {sum(kind.tensors for kind in kinds):,} tensors, {size(sum(kind.bytes for kind in kinds))}:")
            for kind in kinds[:_KINDS_SHOWN]:
                show(f"  {size(kind.bytes):>9} in {kind.tensors:,} of {kind.name}")
            if kinds[_KINDS_SHOWN:]:
                show(f"  and {len(kinds) - _KINDS_SHOWN} smaller kinds, which --json lists")
    if done.complete:
        show(
            f"{destination} is complete: {done.scheme}, {done.tensors:,} tensors, {done.quantized:,} linears quantized."
        )
    else:
        show("Once every share is in one folder, complete it with --finalize.")


@app.command()
def compare(
    first: Annotated[str, typer.Argument(metavar="A")],
    second: Annotated[str, typer.Argument(metavar="B")],
    as_json: JsonOption = False,
) -> None:
    """Compare two checkpoints tensor by tensor. Exits 1 on any difference.

    Example: yeto quant compare ours/ reference/
    """
    from yeto.quant import comparison

    result = comparison.compare(first, second)
    if as_json:
        print_json({"identical": result.identical, "tensors": result.tensors, "differences": result.differences})
    elif result.identical:
        show(f"Identical: {result.tensors:,} tensors.")
    else:
        side = {"missing": "missing from B", "extra": "extra in B"}
        rows = [
            (d.name, side.get(d.kind, d.kind), d.values_differing, d.detail or None, d.largest_error)
            for d in result.differences
        ]
        show(table(("TENSOR", "DIFFERENCE", "VALUES", "DETAIL", "LARGEST ERROR"), rows[:_DIFFERENCES_SHOWN]))
        show(
            f"{len(rows):,} of {result.tensors:,} tensors differ."
            + (" --json lists them all." if len(rows) > _DIFFERENCES_SHOWN else "")
        )
    raise typer.Exit(0 if result.identical else 1)


@app.command("eval")
def evaluate(
    source: Source,
    quantized: Annotated[str, typer.Argument(metavar="DST", help="What `requant` made of it.")],
    text: TextOption,
    tokens: TokensOption = 4096,
    weights_only: Annotated[bool, typer.Option("--weights-only", help="Do not round activations to int8.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Measure a quantized checkpoint's KL to its source, and both perplexities.

    Example: yeto quant eval trained/ trained-w4a8/ --text held-out.jsonl
    """
    _require_train_extra("eval")
    from yeto.tasks.data.texts import read_texts

    texts = read_texts(text)
    from yeto.modeling import evaluation

    result = evaluation.evaluate(source, quantized, texts, tokens=tokens, int8_activations=not weights_only)
    if as_json:
        print_json(result)
    else:
        show(
            f"KL {result.kl:.4f}, perplexity {result.source_perplexity:.3f} -> {result.perplexity:.3f}, on "
            f"{result.tokens:,} tokens."
        )


@app.command()
def calibrate(
    source: Source,
    destination: Annotated[Path, typer.Argument(metavar="DIR", help="A new folder for the factors.")],
    text: TextOption,
    tokens: TokensOption = 8192,
    scheme: SchemeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compute AWQ factors from sample text, for `requant --awq`.

    Example: yeto quant calibrate base/ factors/ --text prompts.jsonl
    """
    _require_train_extra("calibrate")
    from yeto.tasks.data.texts import read_texts

    texts = read_texts(text)
    from yeto.modeling import calibration

    done = calibration.calibrate(
        source, destination, texts, tokens=tokens, scheme=scheme.value if scheme else "w4a8", progress=say
    )
    if as_json:
        print_json(done)
    else:
        (show(f"Wrote factors for {done.modules:,} modules to {destination}, from {done.tokens:,} tokens."))


@app.command()
def follow(
    source: Annotated[
        str, typer.Argument(metavar="SRC", help="The URL of a BF16 stream: STORE/runs/RUN/policy-releases.")
    ],
    destination: Annotated[
        str | None, typer.Argument(metavar="[DST]", help="The stream to write. The default is SRC-w4a8.")
    ] = None,
    scheme: SchemeOption = None,
    template: TemplateOption = None,
    awq: AwqOption = None,
    divide: DivideOption = Divide["fp32"],
    once: Annotated[bool, typer.Option("--once", help="Convert what is there, and exit.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Turn each BF16 release of a stream into a quantized one, until its run ends. SIGTERM asks for a last pass.

    Example: yeto quant follow s3://rl-runs/runs/my-run/policy-releases
    """
    import tempfile
    import threading

    from yeto.api.run_lookup import store_address
    from yeto.exchange.releases.requantizer import Recipe, Requantizer, open_stream, run_has_ended
    from yeto.quant.hubs.download import locate

    recipe = Recipe(scheme.value if scheme else None, locate(template) if template else None, awq, divide.value)
    origin = store_address(source, None)
    target = store_address(destination or f"{origin.url}-{recipe.scheme or 'w4a8'}", None)
    if origin.url == target.url:
        raise BadInput(f"{source} is both the source and the destination. Name another stream to write.")
    converted: list[dict[str, Any]] = []
    stop = threading.Event()

    def report(manifest: Any, published: int) -> None:
        converted.append(
            {
                "step": manifest.step,
                "derived_from": manifest.derived_from,
                "bytes": published,
                "digest": manifest.digest,
            }
        )
        say(f"Published release {manifest.step} as {manifest.format}, {size(published)}.")

    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    stream = open_stream(origin)
    if stream.latest() is None and (once or run_has_ended(origin)):
        raise BadInput(
            f"{source} holds no release. A run has a BF16 stream if a sampler needs one, or with `release.also: bf16`."
        )
    with tempfile.TemporaryDirectory(prefix="yeto-follow-") as scratch:
        say(f"Following {origin.url} into {target.url}.")
        Requantizer(stream, open_stream(target), Path(scratch), recipe).run(
            stop, report, lambda: once or run_has_ended(origin)
        )
    if as_json:
        print_json({"releases": converted})
