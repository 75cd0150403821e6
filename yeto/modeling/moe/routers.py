"""Which experts each token gets: recording an engine's choices, and making a trainer's routers repeat them."""

import functools
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from yeto.modeling.moe.experts import expert_modules, routed_blocks
from yeto.modeling.recompute import remembered
from yeto.modeling.structure.parts import decoder_layers


class RouteRecorder:
    """Notes the choices of a model's last forward pass."""

    def __init__(self, model: Any) -> None:
        layers = decoder_layers(model)
        self._layer_count = len(layers)
        self._chosen: dict[int, torch.Tensor] = {}
        for number, layer in enumerate(layers):
            for experts in expert_modules(layer):
                experts.register_forward_pre_hook(functools.partial(self._note, number))

    def _note(self, layer: int, experts: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        self._chosen[layer] = inputs[1]

    def routes(self) -> torch.Tensor:
        """[tokens, layers, experts a token]. As in vLLM, a dense layer has zeros."""
        dense = torch.zeros_like(next(iter(self._chosen.values())))
        return torch.stack([self._chosen.get(layer, dense) for layer in range(self._layer_count)], dim=1).short()


class _SteeredChoice(TorchFunctionMode):
    """Changes only which experts are picked. The router's own code weights them, and so keeps its gradient."""

    def __init__(self, router: Any, experts: int | None) -> None:
        super().__init__()
        self._forced = router.forced_experts
        self._experts = experts or len(router.weight)
        self._unmasked: dict[torch.Tensor, torch.Tensor] = {}

    def _is_of_experts(self, scores: torch.Tensor) -> bool:
        """A router may first choose among groups of experts, and with the same k."""
        return self._forced is not None and scores.shape[-2:] == (len(self._forced), self._experts)

    def _steered(self, own_choice: torch.Tensor, forced: torch.Tensor) -> torch.Tensor:
        return torch.where(forced < 0, own_choice, forced.long())

    def _top_k(self, function: Any, arguments: Any, options: Any) -> Any:
        scores = arguments[0]

        def choose() -> torch.Tensor:
            own_choice: torch.Tensor = function(*arguments, **options).indices
            return self._steered(own_choice, self._forced) if self._is_of_experts(scores) else own_choice

        indices = remembered(choose)
        dimension = arguments[2] if len(arguments) > 2 else options.get("dim", -1)
        # The sampler may have chosen from a group that is masked here, and its expert must keep its score.
        values = self._unmasked.get(scores, scores).gather(dimension, indices)
        return torch.return_types.topk((values, indices))

    def _one_at_a_time(self, scores: torch.Tensor) -> Any:
        """Phi's router takes the best expert, and then the best of the others."""

        def choose() -> torch.Tensor:
            own_choice = scores.argmax(-1, keepdim=True)
            if not self._is_of_experts(scores):
                return own_choice
            forced = self._forced.long()
            best = scores.gather(-1, forced.clamp(min=0)).argmax(-1, keepdim=True)
            return self._steered(own_choice, forced.gather(-1, best))

        indices = remembered(choose)
        return torch.return_types.max((scores.gather(-1, indices), indices))

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if function in (torch.topk, torch.Tensor.topk):
            return self._top_k(function, arguments, options)
        if function is torch.Tensor.max and options == {"dim": -1, "keepdim": True}:
            return self._one_at_a_time(arguments[0])
        result = function(*arguments, **options)
        if function is torch.Tensor.masked_fill and self._is_of_experts(result):
            self._unmasked[result] = arguments[0]
        return result


def steer(router: Any, experts: int | None = None) -> None:
    """Make it take `forced_experts`, and repeat its choice in a recomputation."""
    forward = router.forward
    router.forced_experts = None

    @functools.wraps(forward)
    def route(*arguments: Any, **options: Any) -> Any:
        with _SteeredChoice(router, experts):
            return forward(*arguments, **options)

    router.forward = route


class Steering:
    def __init__(self, model: Any) -> None:
        self._routers = {}
        for number, layer in enumerate(decoder_layers(model)):
            for router, experts in routed_blocks(layer):
                steer(router, experts.num_experts)
                self._routers[number] = router

    def force(self, routes: torch.Tensor | None) -> None:
        """For the passes from now on. `routes` is [tokens, layers, experts a token], and a negative row is free."""
        for number, router in self._routers.items():
            router.forced_experts = None if routes is None else routes[:, number]
