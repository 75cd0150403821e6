"""Puts fused stretches in the place of a model's norms, gates, rotary positions and residuals.

Each stretch is the model's own code, so no architecture is named, apart from GLM's hyper-connections. A module that
does not behave as its kind should is left as it is. `kernels/stretches.py` says what a stretch is.
"""

from typing import Any

from yeto.modeling.fusion.gates import fuse_gates
from yeto.modeling.fusion.hyper_connections import fuse_hyper_connections
from yeto.modeling.fusion.norms import fuse_norms
from yeto.modeling.fusion.residuals import fuse_residuals
from yeto.modeling.fusion.rotary import fuse_rotary
from yeto.modeling.kernels.stretches import Fuser
from yeto.modeling.structure.parts import SplitModel, decoder_layers


def fuse_model(model: Any, fuser: Fuser) -> None:
    """Call it while the parameters have no values, and before they are sharded."""
    layers = decoder_layers(model)
    fuse_norms([*layers, SplitModel(model).decoder], fuser)
    fuse_gates(layers, fuser)
    for layer in layers:
        fuse_rotary(layer, fuser)
        fuse_residuals(layer)
        fuse_hyper_connections(layer, fuser)
