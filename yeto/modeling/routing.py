"""Which experts each token gets: recording an engine's choices, and making a trainer's routers repeat them."""

import functools
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from yeto.modeling.experts import expert_modules, routers
from yeto.modeling.recompute import remembered


class RouteRecorder:
    """Notes the choices of a model's last forward pass."""

    def __init__(self, model: Any) -> None:
        layers = model.get_decoder().layers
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


class _SteeredTopK(TorchFunctionMode):
    """Changes only which experts are picked. The router's own code weights them, and so keeps its gradient."""

    def __init__(self, router: Any) -> None:
        super().__init__()
        self._router = router

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if function not in (torch.topk, torch.Tensor.topk):
            return function(*arguments, **options)
        scores = arguments[0]

        def choose() -> torch.Tensor:
            own_choice: torch.Tensor = function(*arguments, **options).indices
            forced = self._router.forced_experts
            # A router may first choose among groups of experts, and with the same k.
            if forced is None or scores.shape != (len(forced), len(self._router.weight)):
                return own_choice
            return torch.where(forced < 0, own_choice, forced.long())

        indices = remembered(choose)
        dimension = arguments[2] if len(arguments) > 2 else options.get("dim", -1)
        return torch.return_types.topk((scores.gather(dimension, indices), indices))


def steer(router: Any) -> None:
    """Make it take `forced_experts`, and repeat its choice in a recomputation. Every family's chooses by `topk`."""
    forward = router.forward
    router.forced_experts = None

    @functools.wraps(forward)
    def route(*arguments: Any, **options: Any) -> Any:
        with _SteeredTopK(router):
            return forward(*arguments, **options)

    router.forward = route


class Steering:
    def __init__(self, model: Any) -> None:
        self._routers = {
            number: router for number, layer in enumerate(model.get_decoder().layers) for router in routers(layer)
        }
        for router in self._routers.values():
            steer(router)

    def force(self, routes: torch.Tensor | None) -> None:
        """For the passes from now on. `routes` is [tokens, layers, experts a token], and a negative row is free."""
        for number, router in self._routers.items():
            router.forced_experts = None if routes is None else routes[:, number]
