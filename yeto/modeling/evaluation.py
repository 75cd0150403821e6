"""How far a quantized checkpoint's predictions are from its source's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from yeto.errors import BadInput
from yeto.families import text_config
from yeto.modeling.devices import Device
from yeto.modeling.quantized.served_model import ServedModel
from yeto.quant.files.checkpoint import read_config
from yeto.quant.hubs.download import locate

WINDOW = 512


@dataclass(frozen=True)
class Evaluation:
    kl: float
    """KL(source, quantized) over the whole vocabulary, in nats, averaged over the tokens."""
    perplexity: float
    source_perplexity: float
    tokens: int


def token_windows(folder: Path, texts: Sequence[str], tokens: int) -> list[torch.Tensor]:
    """The texts' first `tokens` tokens. Each text starts afresh, and a long one is cut into windows."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        raise BadInput(
            f"{folder}: its tokenizer cannot be loaded: {str(error)[:200]} Add the tokenizer's files."
        ) from None
    windows: list[torch.Tensor] = []
    for text in texts:
        if tokens < 2:
            break
        ids = tokenizer.encode(text[: tokens * 32], verbose=False)[:tokens]
        windows += [window[None] for window in torch.tensor(ids, dtype=torch.long).split(WINDOW) if len(window) > 1]
        tokens -= len(ids)
    if not windows:
        raise BadInput(
            f"The text gives fewer than two tokens with the tokenizer of {folder}. "
            "Give more text, and check the tokenizer."
        )
    return windows


@torch.no_grad()
def evaluate(
    source: str | Path,
    quantized: str | Path,
    texts: Sequence[str],
    *,
    tokens: int = 4096,
    int8_activations: bool = True,
) -> Evaluation:
    """On the CPU, with both models in memory."""
    folders = locate(source), locate(quantized)
    if len({text_config(read_config(folder)).get("vocab_size") for folder in folders}) > 1:
        raise BadInput(
            f"{folders[1]}: has another vocabulary than {folders[0]}. Name a checkpoint that was made from it."
        )
    windows = token_windows(folders[0], texts, tokens)
    models = [
        ServedModel(folder, Device.of("cpu"), packed=False, int8_activations=int8_activations).model
        for folder in folders
    ]
    totals = torch.zeros(3, dtype=torch.float64)
    for window in windows:
        exact, rounded = (
            model(input_ids=window, use_cache=False).logits[0, :-1].float().log_softmax(-1) for model in models
        )
        surprises = [-logprobs.gather(1, window[0, 1:, None]).sum() for logprobs in (rounded, exact)]
        totals += torch.stack([(exact.exp() * (exact - rounded)).sum(), *surprises])
    count = sum(window.shape[1] - 1 for window in windows)
    kl, loss, source_loss = (totals / count).tolist()
    if not math.isfinite(kl + loss + source_loss):
        raise BadInput(f"{folders[1]} or its source gives NaN or infinity. Check both with `yeto quant requant`.")
    return Evaluation(kl, math.exp(loss), math.exp(source_loss), count)
