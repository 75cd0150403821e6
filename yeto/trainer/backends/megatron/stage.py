"""One stage of the pipeline, as Megatron's schedule calls it."""

from typing import Any

import torch

from yeto.modeling.moe.experts import routers
from yeto.modeling.structure.meta_model import allocate
from yeto.modeling.structure.parts import decoder_layers
from yeto.trainer.backends.megatron.config import megatron_config
from yeto.trainer.backends.megatron.layers import Layer, RowInputs
from yeto.trainer.backends.megatron.runtime import Layers
from yeto.trainer.backends.megatron.slots import Slot, slots_in
from yeto.trainer.backends.scores import OwnRow
from yeto.trainer.ranks import Ranks


class Stage(torch.nn.Module):
    """The embedding, the last norm and the head are transformers' own, as on the other back end."""

    def __init__(self, model: Any, numbers: range, ranks: Ranks, layers: Layers) -> None:
        from megatron.core.enums import ModelType

        super().__init__()
        self.config = megatron_config(model, ranks, layers)
        self.model_type = ModelType.encoder_or_decoder
        place = ranks.device.place
        body = model.get_decoder()
        is_last = ranks.stage == ranks.stages - 1
        self.embedding = None if ranks.stage else model.get_input_embeddings()
        self.norm = body.norm if is_last else None
        self.head = model.get_output_embeddings() if is_last else None
        self.rotary = body.rotary_emb
        ends = [module for module in (self.embedding, self.norm, self.head) if module is not None]
        originals = decoder_layers(model)[numbers.start : numbers.stop]
        for module in (self.rotary, *ends, *(router for layer in originals for router in routers(layer))):
            allocate(module, place)
        self.layers = torch.nn.ModuleList(Layer(original, self.config, layers, place) for original in originals)
        self._received: torch.Tensor | None = None

        found = {module.weight: [Slot(module, module.weight)] for module in ends}
        for original, layer in zip(originals, self.layers, strict=True):
            found |= {parameter: slots_in(layer.inner, name) for name, parameter in original.named_parameters()}
        self.slots = {name: found[parameter] for name, parameter in model.named_parameters() if parameter in found}
        """By transformers' names, in their order."""

        # A parameter that nothing fills would compute with whatever its memory held.
        filled = {slot.parameter for slots in self.slots.values() for slot in slots}
        unfilled = [name for name, values in self.named_parameters() if values not in filled and values.numel()]
        assert not unfilled, f"Megatron has parameters that yeto does not know: {unfilled}"

    def set_input_tensor(self, received: list[torch.Tensor | None]) -> None:
        [self._received] = received

    def forward(self, own: OwnRow, routes: torch.Tensor | None) -> torch.Tensor:
        """[tokens, 1, hidden]."""
        hidden = self._received if self.embedding is None else self.embedding(own.tokens[0])[:, None]
        assert hidden is not None
        self._received = None
        cos, sin = (table[0, :, None, None] for table in self.rotary(hidden, own.positions))
        row = RowInputs(own.attend, cos, sin, routes)
        for layer in self.layers:
            hidden = layer(hidden, row=row)
        output: torch.Tensor = hidden if self.norm is None else self.norm(hidden)
        return output
