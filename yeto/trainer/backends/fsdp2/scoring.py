"""The forward pass: log-probs and entropies of the sampled tokens. No other position gets logits."""

import functools
from typing import Any

import torch
from torch.nn.functional import pad

from yeto.exchange.parameter_shapes import LOGIT_CHUNK
from yeto.families import is_vision
from yeto.modeling.adapters import NO_MASKS, adapt_to_packed_rows
from yeto.modeling.attention import PackedRow
from yeto.modeling.images import Inputs, image_marks
from yeto.modeling.kernels import Kernels
from yeto.modeling.parts import SplitModel
from yeto.modeling.recompute import recomputed
from yeto.modeling.routing import Steering
from yeto.modeling.rows import on_device
from yeto.trainer.backends.fsdp2.ulysses import SlicedRow
from yeto.trainer.backends.fsdp2.vision import RowImages
from yeto.trainer.packing import MicroBatch

_BAND_ELEMENTS = 1 << 18


def _scaled(logits: torch.Tensor, scale: float) -> torch.Tensor:
    return logits.float() if scale == 1 else logits.float() * scale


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
            logprobs = _scaled(logits[band], scale).log_softmax(-1)
            scores[0, band] = logprobs.gather(1, targets[band, None])[:, 0]
            scores[1, band] = -logprobs.exp().mul_(logprobs).nansum(-1)  # a model may rule tokens out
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
            scaled = _scaled(logits[band], ctx.scale)
            pull = by_logprob[band]
            if ctx.of_entropy:
                pull = pull + by_entropy[band] * (scaled.log_softmax(-1) + scores[1, band, None])
            result[band] = scaled.softmax(-1).mul_(-pull).scatter_add_(1, targets[band, None], by_logprob[band])
        return result, None, None, None


class Scorer(torch.nn.Module):
    """FSDP's root, so that the head's weights are whole while it runs."""

    def __init__(
        self,
        model: Any,
        *,
        packed: bool,
        sequence_group: Any,
        entropy_gradient: bool,
        kernels: Kernels | None = None,
        keeps_logits: bool = False,
        steering: Steering | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.packed = packed
        self.row_images = RowImages(model) if packed and getattr(model.config, "vision_config", None) else None
        self._masks = NO_MASKS if packed and adapt_to_packed_rows(model) else None
        self._kernels = kernels
        self._keeps_logits = keeps_logits
        self._steering = steering
        self._group = sequence_group
        self._entropy_gradient = entropy_gradient
        self._halves = SplitModel(model)

    def forward(self, batch: MicroBatch, temperature: float, images: Inputs) -> torch.Tensor:
        """Two rows: the log-probs, and the entropies. `images`, if there are any, are the first tree's."""
        images_by_tree = batch.images | {0: images} if images else batch.images
        if self.packed:
            scores = self._score_packed(batch, temperature, images_by_tree)
        else:
            scores = self._score_sequence(batch, temperature, images_by_tree.get(0, {}))
        return scores + self._every_vision_weight()

    def _replay_routes(self, batch: MicroBatch, own_tokens: slice) -> None:
        if self._steering:
            routes = batch.flat.routes_of(own_tokens)
            self._steering.force(None if routes is None else on_device(routes, batch.inputs.device))

    def _score_sequence(self, batch: MicroBatch, temperature: float, images: Inputs) -> torch.Tensor:
        self._replay_routes(batch, slice(0, batch.inputs.shape[1]))
        inputs = {name: values.to(batch.inputs.device) for name, values in images.items()}
        if images:
            inputs |= image_marks(self.model, batch.inputs)
        hidden = self._halves.hidden_states(input_ids=batch.inputs, **inputs, use_cache=False)[0]
        return self._head(hidden[batch.predictors], batch.targets, temperature)

    def _score_packed(self, batch: MicroBatch, temperature: float, images: dict[int, Inputs]) -> torch.Tensor:
        place = batch.inputs.device
        padding = -batch.inputs.shape[1] % self._group.size() if self._group else 0
        whole_row = PackedRow([*batch.shapes, (padding, [])] if padding else batch.shapes, place, self._kernels)
        row = SlicedRow(whole_row, self._group) if self._group else whole_row

        self._replay_routes(batch, row.own)
        tokens = pad(batch.inputs, (0, padding))[:, row.own]
        inputs = {"input_ids": tokens, "position_ids": whole_row.positions[:, row.own]}
        if images and self.row_images:
            embeddings = self.model.get_input_embeddings()(inputs.pop("input_ids"))
            inputs |= self.row_images.decoder_inputs(batch, images, embeddings, row)
        decoder = self._halves.decoder
        hidden = decoder(**inputs, attention_mask=self._masks, attend=row, use_cache=False).last_hidden_state[0]
        if not isinstance(row, SlicedRow):
            return self._head(hidden[batch.predictors], batch.targets, temperature)

        predictors = batch.flat.predictors
        mine = (predictors >= row.own.start) & (predictors < row.own.stop)
        own_hidden = hidden[on_device(predictors[mine] - row.own.start, place).long()]
        own_scores = self._head(own_hidden, on_device(batch.flat.targets[mine], place).long(), temperature)
        return row.joined(own_scores, on_device(mine, place))

    def _every_vision_weight(self) -> torch.Tensor | int:
        """Zero. A rank without an image must still reduce the same gradients as the others."""
        trained = (
            parameter
            for name, parameter in self.model.named_parameters()
            if parameter.requires_grad and is_vision(name)
        )
        return sum(parameter.flatten()[0] * 0 for parameter in trained)

    def _head(self, hidden: torch.Tensor, targets: torch.Tensor, temperature: float) -> torch.Tensor:
        def chunk(states: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
            logits = self._halves.logits(states)
            how = 1 / temperature, self._entropy_gradient
            scores: torch.Tensor = _Scores.apply(logits, wanted, *how)  # type: ignore[no-untyped-call]
            return scores

        # The last chunk's gradient comes first, so its logits are always worth keeping.
        *others, last = zip(hidden.split(LOGIT_CHUNK), targets.split(LOGIT_CHUNK), strict=True)
        earlier = chunk if self._keeps_logits else functools.partial(recomputed, chunk)
        return torch.cat([*(earlier(*arguments) for arguments in others), chunk(*last)], dim=1)
