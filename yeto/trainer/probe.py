"""The fixed tokens that travel with each release, and the trainer's log-probs for them."""

from pathlib import Path

import transformers

from yeto.exchange.releases.manifest import Probe
from yeto.trainer.backends.base import TrainBackend
from yeto.trainer.packing import MicroBatch, lone_sequence

TOKENS = 64
# Prose, arithmetic, code and Chinese, so that an MoE routes it widely. A healthy model finds most of it easy.
TEXT = (
    "The river rose after three days of rain, so the farmers moved 12 + 30 = 42 sheep up the hill.\n"
    "def area(width, height):\n    return width * height\n"
    "今天天气很好。Water boils at 100 degrees Celsius, and Paris is the capital of France."
)


def probe_tokens(folder: Path, context: int, trusts_code: bool = False) -> list[int]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trusts_code)
    tokens = tokenizer.encode(TEXT, add_special_tokens=False)
    return list(tokens[: max(2, min(TOKENS, context - 1))])


def take_probe(network: TrainBackend, tokens: list[int]) -> Probe | None:
    """Score the probe's tokens. Every rank must call this. None if the model's output is not finite."""
    batch = MicroBatch([lone_sequence(tokens)], network.ranks.device.place)
    logprobs = network.logprobs(batch, temperature=1.0).logprobs
    return Probe(tokens=tokens, logprobs=logprobs.tolist()) if logprobs.isfinite().all() else None
