"""The job file: what to train, on what, and how."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from yeto.config.document import Document, load_mapping, parse_yaml, plain_key
from yeto.config.schema import AnyCase, OneOrMany, Section, Text, beside, plain_keys, validate
from yeto.errors import BadInput, quoted

Format = Annotated[Literal["bf16", "w8a8", "w4a8"], AnyCase]
Aggregation = Literal["token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]
_Beta = Annotated[float, Field(ge=0, lt=1)]


class Optimizer(Section):
    lr: float = Field(default=1e-6, ge=0, le=1)
    """AdamW's peak learning rate."""
    schedule: Annotated[Literal["constant", "linear", "cosine"], AnyCase] = "constant"
    """`constant`, or `linear` or `cosine`, which fall towards zero over `steps`."""
    warmup_steps: int = Field(default=0, ge=0)
    """Steps over which the rate rises to its peak."""
    betas: tuple[_Beta, _Beta] = (0.9, 0.999)
    """AdamW's decay of the gradient's mean and variance."""
    weight_decay: float = Field(default=0.01, ge=0)
    """AdamW's decoupled weight decay."""
    grad_clip: float = Field(default=1.0, gt=0)
    """The largest norm of a step's gradient."""


class Rollout(Section):
    prompts_per_step: int = Field(default=8, ge=1, le=65_536)
    """Prompts in one optimizer step."""
    answers_per_prompt: int = Field(default=8, ge=2, le=1024)
    """Answers that GRPO compares for each prompt."""
    max_prompt_tokens: int = Field(default=512, ge=1)
    """A longer prompt is dropped, with that reason."""
    max_new_tokens: int = Field(default=256, ge=1)
    """The longest answer."""
    temperature: float = Field(default=1.0, ge=0.01, le=100)
    """Of sampling, and of the trainer's log-probs too."""
    staleness: float = Field(default=1.0, ge=0, le=64)
    """How many steps' worth of prompts the samplers may run ahead. 0 makes them take turns with the trainer."""
    max_age: int = Field(default=4, ge=0)
    """A group whose release is more steps older than the step that would train on it is dropped."""
    reward_timeout_s: float = Field(default=60, gt=0)
    """The time limit of one call of a reward file's function."""


class Algorithm(Section):
    importance_cap: float = Field(default=2.0, gt=0)
    """The cap on each token's weight, the trainer's probability over the sampler's."""
    normalize_advantages: bool = True
    """Divide by the group's standard deviation. Dr.GRPO does not."""
    aggregation: Annotated[Aggregation, AnyCase] = "token-mean"
    """How token losses become the step's loss: any of verl's five `loss_agg_mode` names."""


class Trainer(Section):
    match_grid: bool = True
    """Compute the forward pass on the release's integer grid, with a straight-through gradient."""
    micro_batch_tokens: int = Field(default=2048, ge=1)
    """Tokens in one forward pass on one rank. A single longer sequence gets a pass to itself."""


class Release(Section):
    template: Text | None = None
    """A quantized checkpoint whose layout the quantized releases take, as in `yeto quant requant`."""
    awq: Text | None = None
    """A folder of AWQ factors, folded into the weights once, at load."""
    also: Annotated[tuple[Format, ...], OneOrMany] = ()
    """Formats to publish although no sampler needs them."""
    full_every: int = Field(default=100, ge=1)
    """Steps between full releases. Those in between are deltas."""


class Job(Section):
    model: Text
    """A Hugging Face hub name, or a folder."""
    data: Text
    """A JSON Lines, JSON, CSV or parquet file of prompts."""
    reward: Text
    """A built-in reward's name, or `file.py:function`."""
    steps: int = Field(default=100, ge=1, le=10_000_000)
    """Optimizer steps in the run."""
    seed: int = Field(default=0, ge=0, lt=2**31)
    """Seeds the order of the prompts, and sampling."""
    optimizer: Optimizer = Optimizer()
    rollout: Rollout = Rollout()
    algorithm: Algorithm = Algorithm()
    trainer: Trainer = Trainer()
    release: Release = Release()


def load_job(path: Path, overrides: Sequence[str] = ()) -> Job:
    """The job with `KEY=VALUE` overrides applied and its paths absolute. An override's path starts from here."""
    document = load_mapping(path)
    for override in overrides:
        _apply(document, override)
    job, _ = validate(Job, document.root, document)
    document.refuse_if_faulty()
    assert job is not None

    def located(value: str, *place: str) -> str:
        typed_here = any(place[: len(key)] == key for key in document.overridden)
        from_here, from_file = beside(Path.cwd() / "_", value), beside(path, value)
        return str(from_here if typed_here and (from_here.exists() or not from_file.exists()) else from_file)

    folder = located(job.model, "model")
    is_folder = Path(folder).exists() or job.model.startswith(("/", ".", "~"))
    file, colon, function = job.reward.rpartition(":")
    release = {
        key: located(value, "release", key) for key in ("template", "awq") if (value := getattr(job.release, key))
    }
    return job.model_copy(
        update={
            "model": folder if is_folder else job.model,
            "data": located(job.data, "data"),
            "reward": f"{located(file, 'reward')}:{function}" if colon else job.reward,
            "release": job.release.model_copy(update=release),
        }
    )


def _apply(document: Document, override: str) -> None:
    dotted, equals, text = override.partition("=")
    place = tuple(plain_key(part) for part in dotted.split("."))
    if not equals or not all(place):
        raise BadInput(f"--set {quoted(override)}: write KEY=VALUE, such as optimizer.lr=1e-6.")
    section: dict[str, Any] = plain_keys(document.root)
    document.root = section
    for part in place[:-1]:
        inner = section.get(part)
        section[part] = plain_keys(inner) if isinstance(inner, dict) else {}
        section = section[part]
    # Anything else stays as typed, since a path may hold `#` or `: `.
    is_yaml = text.startswith(("[", "{", '"', "'")) or text == "null"
    section[place[-1]] = parse_yaml(text, f"--set {dotted}").root if is_yaml else text
    document.overridden.add(place)
