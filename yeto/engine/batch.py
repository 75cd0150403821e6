"""Continuous batching: requests join and leave between any two tokens, and equal prompts are computed once."""

import random
from collections import deque
from collections.abc import Callable, Set
from dataclasses import dataclass, field
from typing import Any

import torch

from yeto.engine.cache import KeyValueCache
from yeto.modeling.attention.packed import PackedRow
from yeto.modeling.moe.routers import RouteRecorder

_PREFILL_TOKENS = 2048


@dataclass
class Choice:
    request: "Request"
    randomness: random.Random
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: str | None = None
    routes: list[torch.Tensor] = field(default_factory=list)
    """The experts of the prompt's tokens, and then of each later input."""


@dataclass
class Request:
    prompt: list[int]
    n: int
    max_tokens: int
    temperature: float
    seed: int
    stop_tokens: Set[int]
    score_prompt: bool = False
    top_p: float = 1.0
    images: dict[str, torch.Tensor] = field(default_factory=dict)
    done: Callable[[], object] = lambda: None
    choices: list[Choice] = field(init=False)
    prompt_logprobs: list[float] = field(default_factory=list)
    first_route: int = 0
    """The number of tokens whose routes the caller has already."""
    has_stop_string: Callable[[list[int]], bool] | None = None

    def __post_init__(self) -> None:
        self.choices = [Choice(self, random.Random(self.seed + index)) for index in range(self.n)]


class Batch:
    def __init__(self, model: Any, device: torch.device, max_sequences: int, *, records_routes: bool = False) -> None:
        self.model = model
        self._recorder = RouteRecorder(model) if records_routes else None
        self.device = device
        self.max_sequences = max_sequences
        self.waiting: deque[Request] = deque()
        self.running: list[Choice] = []
        self.sampled = 0
        self._cache = KeyValueCache()

    @torch.inference_mode()
    def advance(self) -> None:
        """Admit what fits, or else add one token to every running sequence."""
        admitted: dict[object, list[Request]] = {}
        rows = len(self.running)
        tokens = 0
        while (
            self.waiting and tokens < _PREFILL_TOKENS and (not rows or rows + self.waiting[0].n <= self.max_sequences)
        ):
            request = self.waiting.popleft()
            prompt = (request.score_prompt, *request.prompt)
            rows += request.n
            if prompt not in admitted:  # an environment's episodes come one by one, and are often alike
                tokens += len(request.prompt)
            admitted.setdefault(prompt, []).append(request)
        if admitted:
            self._prefill(list(admitted.values()))
        elif self.running:
            self._decode()
        self._retire()

    def _tensor(self, values: list[Any]) -> torch.Tensor:
        return torch.tensor(values, device=self.device)

    def _reserve(self) -> None:
        self._cache.reserve(
            len(self.running), max(len(choice.request.prompt) + len(choice.tokens) for choice in self.running)
        )

    def _prefill(self, alike: list[list[Request]]) -> None:
        """Run the prompts of new requests. The requests of each inner list share one prompt."""
        prompts = [requests[0].prompt for requests in alike]
        owners = [[choice for request in requests for choice in request.choices] for requests in alike]
        row = PackedRow([(len(prompt), ()) for prompt in prompts], self.device)
        first = len(self.running)
        rows = []
        kept = []
        end = 0
        for (request, *_), choices in zip(alike, owners, strict=True):
            rows.append(range(len(self.running), len(self.running) + len(choices)))
            self.running += choices
            end += len(request.prompt)
            kept.append(range(end - (len(request.prompt) if request.score_prompt else 1), end))
        self._reserve()
        logits = self.model(
            input_ids=self._tensor([[token for prompt in prompts for token in prompt]]),
            position_ids=row.positions,
            logits_to_keep=self._tensor([position for positions in kept for position in positions]),
            use_cache=False,
            attend=self._cache.filling(row, rows),
        ).logits[0]
        self._keep_routes(owners, row.lengths)
        last = []
        for requests, prompt_logits in zip(alike, logits.split(list(map(len, kept))), strict=True):
            for request in requests:
                last.append(prompt_logits[-1:].expand(request.n, -1))
                self._score_prompt(request, prompt_logits)
        self._sample(self.running[first:], torch.cat(last))

    def _keep_routes(self, owners: list[list[Choice]], lengths: list[int]) -> None:
        """Give each run of the last pass's tokens to the choices that share it."""
        if self._recorder:
            for choices, routes in zip(owners, self._recorder.routes().cpu().split(lengths), strict=True):
                for choice in choices:
                    choice.routes.append(routes)

    def _score_prompt(self, request: Request, logits: torch.Tensor) -> None:
        if len(logits) > 1:
            scores = logits[:-1].float().log_softmax(-1).gather(1, self._tensor(request.prompt[1:])[:, None])
            request.prompt_logprobs = scores[:, 0].tolist()

    def _decode(self) -> None:
        positions = self._tensor([len(choice.request.prompt) + len(choice.tokens) - 1 for choice in self.running])
        self._reserve()
        logits = self.model(
            input_ids=self._tensor([choice.tokens[-1:] for choice in self.running]),
            position_ids=positions[:, None],
            use_cache=False,
            attend=self._cache.extending(positions),
        ).logits[:, 0]
        self._keep_routes([[choice] for choice in self.running], [1] * len(self.running))
        self._sample(self.running, logits)

    def _sample(self, choices: list[Choice], logits: torch.Tensor) -> None:
        """Draw each sequence's next token from its own generator, so that it does not depend on the batch."""
        self.sampled += len(choices)
        temperatures = self._tensor([[choice.request.temperature] for choice in choices])
        logprobs = logits.float().div_(temperatures.where(temperatures > 0, 1.0)).log_softmax(-1)
        for row, choice in enumerate(choices):
            if choice.request.top_p < 1:
                ordered, order = logprobs[row].exp().sort(descending=True)
                logprobs[row, order[ordered.cumsum(0) - ordered >= choice.request.top_p]] = -torch.inf
                logprobs[row] = logprobs[row].log_softmax(0)
        totals = logprobs.exp().cumsum_(-1)
        draws = self._tensor([[1.0 - choice.randomness.random()] for choice in choices]) * totals[:, -1:]
        tokens = torch.searchsorted(totals, draws).clamp_(max=logits.shape[-1] - 1)
        if not bool(temperatures.all()):
            tokens = tokens.where(temperatures > 0, logprobs.argmax(-1, keepdim=True))
        for choice, [token], [logprob] in zip(
            choices, tokens.tolist(), logprobs.gather(1, tokens).tolist(), strict=True
        ):
            choice.tokens.append(token)
            choice.logprobs.append(logprob)
            request = choice.request
            if token in request.stop_tokens or (request.has_stop_string and request.has_stop_string(choice.tokens)):
                choice.finish_reason = "stop"
            elif len(choice.tokens) >= request.max_tokens:
                choice.finish_reason = "length"

    def _retire(self) -> None:
        ended = {id(choice.request): choice.request for choice in self.running if choice.finish_reason}
        live = [row for row, choice in enumerate(self.running) if not choice.finish_reason]
        holes = [row for row in range(len(live)) if self.running[row].finish_reason]
        if holes:
            movers = live[-len(holes) :]
            self._cache.move(
                movers,
                holes,
                max(len(self.running[row].request.prompt) + len(self.running[row].tokens) for row in movers),
            )
            for hole, mover in zip(holes, movers, strict=True):
                self.running[hole] = self.running[mover]
        del self.running[len(live) :]
        for request in ended.values():
            if all(choice.finish_reason for choice in request.choices):
                request.done()

    def drop_cache(self) -> None:
        """Free the KV cache. No sequence may be running."""
        self._cache = KeyValueCache()

    def abort(self) -> None:
        """End every request where it stands."""
        for choice in self.running:
            choice.finish_reason = "abort"
        self._retire()
        while self.waiting:
            request = self.waiting.popleft()
            for choice in request.choices:
                choice.finish_reason = "abort"
            request.done()
