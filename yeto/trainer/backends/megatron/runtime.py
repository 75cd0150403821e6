"""Imports Megatron as each vendor demands, and starts its process groups."""

import functools
import importlib
import importlib.util
import sys
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from yeto.modeling.devices import COLLECTIVE_TIMEOUT, HOST
from yeto.trainer.backends.megatron.cpu_shims import apply_shims
from yeto.trainer.ranks import Ranks


class Layers(NamedTuple):
    """Whose linears and norms Megatron builds its layers from."""

    name: str
    provider: Any
    groups_experts: bool
    """Whether one product serves all of a rank's experts."""


def _adapt_to_ascend() -> None:
    """MindSpeed patches Megatron as it imports it, and takes the command line for its own."""
    arguments = sys.argv
    sys.argv = arguments[:1]
    try:
        adaptor = importlib.import_module("mindspeed.megatron_adaptor")
        adaptor.repatch({"use_flash_attn": True})
    finally:
        sys.argv = arguments


@functools.cache
def import_megatron(device_type: str) -> Layers:
    if device_type == "npu":
        _adapt_to_ascend()
    if device_type == "cpu":
        apply_shims(HOST)

    if device_type == "npu" or (device_type == "cuda" and importlib.util.find_spec("transformer_engine")):
        from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider

        provider = TESpecProvider()
        provider.fuse_layernorm_and_linear = lambda: False  # the grid rounds what passes between the two
        return Layers("MindSpeed" if device_type == "npu" else "Transformer Engine", provider, groups_experts=True)

    from megatron.core.models.backends import LocalSpecProvider
    from megatron.core.transformer import multi_latent_attention

    # Without Transformer Engine, 0.16 takes it for present, and 0.21 asks for one of its classes.
    multi_latent_attention.HAVE_TE = False
    multi_latent_attention.QuantizedTensor = ()
    return Layers("megatron-core", LocalSpecProvider(), groups_experts=False)


@functools.lru_cache(maxsize=1)
def join_groups(ranks: Ranks) -> Any:
    """Returns Megatron's `parallel_state`. Its order of ranks is ours: experts innermost, and stages outermost."""
    from megatron.core import parallel_state

    if parallel_state.is_initialized():
        parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        pipeline_model_parallel_size=ranks.stages,
        expert_model_parallel_size=ranks.experts,
        distributed_timeout_minutes=int(COLLECTIVE_TIMEOUT.total_seconds()) // 60,
        create_gloo_process_groups=False,
    )
    # All of a group's ranks must take part in its first call, and a pipeline's first is between two of them.
    dist.all_reduce(torch.zeros(1, device=ranks.device.place), group=parallel_state.get_pipeline_model_parallel_group())
    return parallel_state
