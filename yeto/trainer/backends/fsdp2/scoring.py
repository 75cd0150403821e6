"""The forward pass: log-probs and entropies of the sampled tokens. No other position gets logits."""

from typing import Any

import torch
from torch.nn.functional import linear, pad
from torch.utils.checkpoint import checkpoint

from yeto.exchange.parameter_shapes import LOGIT_CHUNK
from yeto.families import is_vision
from yeto.modeling.attention import PackedRow
from yeto.modeling.images import Inputs, image_marks
from yeto.trainer.backends.fsdp2.ulysses import SlicedRow
from yeto.trainer.packing import MicroBatch

_BAND_ELEMENTS = 1 << 20


class _Scores(torch.autograd.Function):
    """It keeps only the logits for the backward pass. On the host, it works in bands that stay in the cache."""

    @staticmethod
    def _bands(logits: torch.Tensor) -> list[slice]:
        rows = max(1, _BAND_ELEMENTS // logits.shape[1]) if logits.is_cpu else max(1, len(logits))
        return [slice(start, start + rows) for start in range(0, len(logits), rows)]

    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, targets: torch.Tensor, scale: float, of_entropy: bool) -> torch.Tensor:
        scores = logits.new_empty(2, len(logits), dtype=torch.float32)
        for band in _Scores._bands(logits):
            logprobs = (logits[band].float() * scale).log_softmax(-1)
            scores[0, band] = logprobs.gather(1, targets[band, None])[:, 0]
            scores[1, band] = -logprobs.exp().mul_(logprobs).sum(-1)
        ctx.save_for_backward(logits, targets, scores)
        ctx.scale = scale
        ctx.of_entropy = of_entropy
        return scores

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        logits, targets, scores = ctx.saved_tensors
        by_logprob, by_entropy = (gradients[0] * ctx.scale)[:, :, None]
        result = torch.empty_like(logits)
        for band in _Scores._bands(logits):
            scaled = logits[band].float() * ctx.scale
            pull = by_logprob[band]
            if ctx.of_entropy:
                pull = pull + by_entropy[band] * (scaled.log_softmax(-1) + scores[1, band, None])
            result[band] = scaled.softmax(-1).mul_(-pull).scatter_add_(1, targets[band, None], by_logprob[band])
        return result, None, None, None


class Scorer(torch.nn.Module):
    """FSDP's root, so that the head's weights are whole while it runs."""

    def __init__(self, model: Any, *, packed: bool, sequence_group: Any, entropy_gradient: bool) -> None:
        super().__init__()
        self.model = model
        self.packed = packed
        self._group = sequence_group
        self._entropy_gradient = entropy_gradient
        text = model.config.get_text_config()
        self._scale = (getattr(text, "logit_scale", None) or 1) / (getattr(text, "logits_scaling", None) or 1)
        self._cap = getattr(text, "final_logit_softcapping", None)

    def forward(self, batch: MicroBatch, temperature: float, images: Inputs) -> torch.Tensor:
        """Two rows: the log-probs, and the entropies."""
        if not self.packed:
            marks = image_marks(self.model, batch.inputs) if images else {}
            hidden = self._hidden(input_ids=batch.inputs, **images, **marks)
            return self._head(hidden[batch.predictors], batch.targets, temperature) + self._every_vision_weight()
        if self._group is None:
            row = PackedRow(batch.shapes, batch.inputs.device)
            hidden = self._hidden(input_ids=batch.inputs, position_ids=row.positions, attend=row)
            return self._head(hidden[batch.predictors], batch.targets, temperature)
        extra = -batch.inputs.shape[1] % self._group.size()
        row = PackedRow(batch.shapes + [(extra, [])] * bool(extra), batch.inputs.device)
        sliced = SlicedRow(row, self._group)
        own_tokens = sliced.own
        inputs = pad(batch.inputs, (0, extra))
        hidden = self._hidden(input_ids=inputs[:, own_tokens], position_ids=row.positions[:, own_tokens], attend=sliced)
        mine = (batch.predictors >= own_tokens.start) & (batch.predictors < own_tokens.stop)
        return sliced.joined(
            self._head(hidden[batch.predictors[mine] - own_tokens.start], batch.targets[mine], temperature), mine
        )

    def _hidden(self, **inputs: Any) -> torch.Tensor:
        hidden: torch.Tensor = self.model.base_model(**inputs, use_cache=False).last_hidden_state[0]
        return hidden

    def _every_vision_weight(self) -> torch.Tensor | int:
        """Zero. A rank without an image must still reduce the same gradients as the others."""
        trained = (
            parameter
            for name, parameter in self.model.named_parameters()
            if parameter.requires_grad and is_vision(name)
        )
        return sum(parameter.flatten()[0] * 0 for parameter in trained)

    def _head(self, hidden: torch.Tensor, targets: torch.Tensor, temperature: float) -> torch.Tensor:
        head = self.model.get_output_embeddings()

        def chunk(states: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
            logits = linear(states, head.weight, head.bias)
            logits = (logits / self._cap).tanh() * self._cap if self._cap else logits
            how = self._scale / temperature, self._entropy_gradient
            scores: torch.Tensor = _Scores.apply(logits, wanted, *how)  # type: ignore[no-untyped-call]
            return scores

        # The last chunk's gradient comes first, so only its logits are worth keeping.
        *others, last = zip(hidden.split(LOGIT_CHUNK), targets.split(LOGIT_CHUNK), strict=True)
        return torch.cat(
            [*(checkpoint(chunk, *arguments, use_reentrant=False) for arguments in others), chunk(*last)], dim=1
        )
