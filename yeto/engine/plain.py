"""For models that can't share a row: one request at a time, on transformers' own cache."""

import functools
import inspect
from typing import Any

import torch

from yeto.engine.batch import Batch
from yeto.modeling.images import image_marks


class PlainBatch(Batch):
    """The prompt is still computed once. An answer that has ended keeps its row until the request's last has."""

    _past: Any = None

    @functools.cached_property
    def _cache_name(self) -> str:
        """transformers is renaming it."""
        return "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"

    @torch.inference_mode()
    def advance(self) -> None:
        if self.running:
            choices = self.running[0].request.choices
            last = self._tensor([choice.tokens[-1:] for choice in choices])
            logits = self.model(input_ids=last, use_cache=True, **{self._cache_name: self._past}).logits[:, -1]
            self._keep_routes([[] if choice.finish_reason else [choice] for choice in choices], [1] * len(choices))
            self._sample(self.running, logits[[row for row, choice in enumerate(choices) if not choice.finish_reason]])
        elif self.waiting:
            self._start()
        self._retire()

    def _start(self) -> None:
        request = self.waiting.popleft()
        tokens = self._tensor([request.prompt])
        if hasattr(self.model.base_model, "rope_deltas"):  # the last request's images would shift this one's positions
            self.model.base_model.rope_deltas = None
        images = request.images | image_marks(self.model, tokens) if request.images else {}
        output = self.model(input_ids=tokens, use_cache=True, logits_to_keep=0 if request.score_prompt else 1, **images)
        self._keep_routes([request.choices], [len(request.prompt)])
        self._score_prompt(request, output.logits[0])
        self._past = getattr(output, self._cache_name, None) or output.past_key_values
        self.running = list(request.choices)
        self._past.reorder_cache(self._tensor([0] * request.n))
        self._sample(self.running, output.logits[0, -1:].repeat(request.n, 1))

    def _retire(self) -> None:
        ended = self.running
        self.running = [choice for choice in self.running if not choice.finish_reason]
        if ended and not self.running:
            self._past = None
            ended[0].request.done()
