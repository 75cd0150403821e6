"""Images in a packed row. The tower sees each prompt's images whole, and their features replace its image tokens."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from yeto.modeling.attention.rows import on_device
from yeto.modeling.devices import HOST
from yeto.modeling.images import Inputs, image_marks, image_token
from yeto.quant.files.tensor_file import Array
from yeto.trainer.packing import MicroBatch

FEATURES = "features"
"""In a prompt's inputs, a frozen tower's output [levels, image tokens, hidden], in place of the pixels."""
GRID = "image_grid_thw"


def _joined(features: torch.Tensor | Sequence[torch.Tensor]) -> torch.Tensor:
    return features.flatten(0, -2) if isinstance(features, torch.Tensor) else torch.cat(list(features))


def _add_deep_features(hidden: torch.Tensor, places: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
    return hidden.index_add(1, places, features[None])


class RowImages:
    def __init__(self, model: Any) -> None:
        self._model = model
        decoder = model.get_decoder()
        if hasattr(decoder, "_deepstack_process"):  # its own indexes by a mask, which waits for the card
            decoder._deepstack_process = _add_deep_features

    def _features(self, images: Inputs, place: torch.device) -> torch.Tensor:
        """The first level is the tokens' embeddings. Qwen3-VL adds each further one after a layer."""
        if FEATURES in images:
            return images[FEATURES].to(place)
        inputs = {name: values.to(place) for name, values in images.items()}
        output = self._model.base_model.get_image_features(**inputs, return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return torch.stack([_joined(level) for level in levels])

    @torch.no_grad()
    def encode(self, images: Inputs, place: torch.device) -> Inputs:
        """Run a frozen tower once, for all the passes of a step. The result waits on the host."""
        encoded = {FEATURES: self._features(images, place).to(HOST)}
        return encoded | {GRID: images[GRID].to(HOST)} if GRID in images else encoded

    def prompt_positions(self, prompt: Array, images: Inputs) -> Array:
        """[3, tokens]: time, height and width."""
        tokens = torch.from_numpy(prompt)[None].long()
        find = functools.partial(self._model.base_model.get_rope_index, tokens, image_grid_thw=images[GRID].to(HOST))
        positions: torch.Tensor = find(**image_marks(self._model, tokens))[0]
        return positions[:, 0].numpy()

    def _positions(self, batch: MicroBatch, images: dict[int, Inputs], plain: Array) -> Array:
        """An image takes fewer positions than tokens, and the answers go on from its prompt's last."""
        positions = np.tile(plain, (3, 1))
        for tree, tree_images in images.items():
            prompt, answers = batch.flat.spans(tree)
            positions[:, prompt] = self.prompt_positions(batch.flat.inputs[prompt], tree_images)
            positions[:, answers] += positions[:, prompt].max() + 1 - (prompt.stop - prompt.start)
        return positions

    def decoder_inputs(
        self, batch: MicroBatch, images: dict[int, Inputs], embeddings: torch.Tensor, row: Any
    ) -> dict[str, Any]:
        """What the text model needs for this rank's tokens, whose `embeddings` are [1, tokens, hidden]."""
        place = embeddings.device
        own = row.own
        image_places = []
        for tree in images:
            prompt, _ = batch.flat.spans(tree)
            image_places.append(prompt.start + np.flatnonzero(batch.flat.inputs[prompt] == image_token(self._model)))
        places = np.concatenate(image_places)
        first, last = places.searchsorted([own.start, own.stop]).tolist()
        own_places = on_device(places[first:last] - own.start, place)
        features = torch.cat([self._features(tree_images, place) for tree_images in images.values()], dim=1)
        own_features, *deep_features = features[:, first:last].to(embeddings.dtype)

        inputs: dict[str, Any] = {"inputs_embeds": embeddings.index_copy(1, own_places, own_features[None])}
        if deep_features:
            inputs |= {"visual_pos_masks": own_places, "deepstack_visual_embeds": deep_features}
        if hasattr(self._model.base_model, "get_rope_index"):
            positions = self._positions(batch, images, row.layout.positions)
            inputs["position_ids"] = on_device(positions[:, None, own], place)
        return inputs
