"""The gated delta rule of linear attention, over several sequences in one row.

For each token, a head's state S [key size, value size] decays by exp(log_decay), then learns
S += beta k (v - S'k)', and the output is S'q. Queries and keys are first scaled to length 1.
"""

import importlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import pad

from yeto.modeling.attention.rows import Boundaries, on_device
from yeto.modeling.recompute import recomputed

CHUNK = 64
SEGMENT_ELEMENTS = 1 << 26
"""The size of the plain path's largest tensors. It works through the row in segments, and computes each again."""


class DeltaInputs(NamedTuple):
    """Each is [tokens, heads, size]."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    log_decay: torch.Tensor
    """In FP32. Its size is the key's, or 1 for one decay to a head."""
    beta: torch.Tensor
    """With a size of 1 in the last dimension."""

    def select(self, tokens: torch.Tensor) -> "DeltaInputs":
        return DeltaInputs(*(values.index_select(0, tokens) for values in self))


DeltaRule = Callable[[DeltaInputs, Boundaries, torch.Tensor | None], tuple[torch.Tensor, torch.Tensor]]
"""From the inputs and each sequence's first state, to the outputs and each sequence's last state, in FP32."""


def fla_delta_rule(
    inputs: DeltaInputs, boundaries: Boundaries, first_states: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    if inputs.log_decay.shape[-1] > 1:
        rule = importlib.import_module("fla.ops.kda").chunk_kda
        log_decay = inputs.log_decay
    else:
        rule = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
        log_decay = inputs.log_decay[..., 0]
    output, last_states = rule(
        q=inputs.query[None],
        k=inputs.key[None],
        v=inputs.value[None],
        g=log_decay[None],
        beta=inputs.beta[None, ..., 0],
        initial_state=first_states,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=boundaries.offsets,
    )
    return output.squeeze(0), last_states


def _unit_length(vectors: torch.Tensor) -> torch.Tensor:
    return vectors / (vectors.square().sum(-1, keepdim=True) + 1e-6).sqrt()


def _invert_unit_lower(strictly_lower: torch.Tensor) -> torch.Tensor:
    """The inverse of 1 + L, by doubling the diagonal blocks. Not every card has a triangular solver."""
    places = torch.arange(CHUNK, device=strictly_lower.device)
    differing_bits = places[:, None] ^ places
    inverse = (differing_bits == 0).to(strictly_lower.dtype)
    block = 1
    while block < CHUNK:
        joins_two_blocks = (differing_bits >= block) & (differing_bits < 2 * block)
        inverse = inverse - inverse @ (strictly_lower * joins_two_blocks) @ inverse
        block *= 2
    return inverse


def _decayed_products(
    query: torch.Tensor, key: torch.Tensor, total_decay: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each query's and each key's product with the chunk's keys up to its own, decayed over the distance."""
    later = torch.ones(CHUNK, CHUNK, dtype=torch.bool, device=key.device).triu(1)
    # Subtracting before exp keeps every exponent at or below 0, however fast the decay.
    decay = (
        (total_decay[..., :, None, :] - total_decay[..., None, :, :]).masked_fill(later[..., None], -torch.inf).exp()
    )
    if decay.shape[-1] == 1:
        return query @ key.mT * decay[..., 0], key @ key.mT * decay[..., 0]
    products = (decay * key[..., None, :, :]) @ torch.stack([query, key], dim=-1)
    return products[..., 0], products[..., 1]


def _run_segment(
    sequence_of_chunk: list[int], states: dict[int, torch.Tensor], *chunks: torch.Tensor
) -> tuple[torch.Tensor, dict[int, torch.Tensor]]:
    """`chunks` are the inputs as [chunks, CHUNK, heads, size]. Returns the outputs, and each sequence's new state."""
    query, key, value, log_decay, beta = (values.float().transpose(1, 2) for values in chunks)
    query = _unit_length(query) * query.shape[-1] ** -0.5
    key = _unit_length(key)
    total_decay = log_decay.cumsum(-2)
    query_products, key_products = _decayed_products(query, key, total_decay)
    solver = _invert_unit_lower((key_products * beta).tril(-1))

    decay_from_start = total_decay.exp()
    fresh_values = solver @ (value * beta)
    recalling_keys = solver @ (key * beta * decay_from_start)
    keys_at_end = (key * (total_decay[..., -1:, :] - total_decay).exp()).mT
    whole_decay = decay_from_start[..., -1:, :].mT

    states = dict(states)
    entering_states = []
    learned_values = []
    by_chunk = zip(sequence_of_chunk, fresh_values, recalling_keys, keys_at_end, whole_decay, strict=True)
    for sequence, fresh, recalling, keys, decay in by_chunk:
        state = states[sequence]
        learned = torch.baddbmm(fresh, recalling, state, alpha=-1)
        states[sequence] = torch.baddbmm(state * decay, keys, learned)
        entering_states.append(state)
        learned_values.append(learned)
    output = (query * decay_from_start) @ torch.stack(entering_states) + query_products @ torch.stack(learned_values)
    return output.transpose(1, 2).to(chunks[2].dtype), states


def plain_delta_rule(
    inputs: DeltaInputs, boundaries: Boundaries, first_states: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    tokens, heads, key_size = inputs.key.shape
    device = inputs.key.device
    lengths = np.array(boundaries.lengths)

    # Each sequence is padded to whole chunks with zeros, which leave its state as it is.
    padding = -lengths % CHUNK
    places = np.arange(tokens) + np.repeat(padding.cumsum() - padding, lengths)
    sources = np.full(tokens + padding.sum(), tokens)
    sources[places] = np.arange(tokens)
    padded = DeltaInputs(*(pad(values, (0, 0, 0, 0, 0, 1)) for values in inputs)).select(on_device(sources, device))
    sequence_of_chunk = np.repeat(np.arange(len(lengths)), (lengths + padding) // CHUNK).tolist()

    if first_states is None:
        empty = inputs.log_decay.new_zeros(heads, key_size, inputs.value.shape[-1])
        states = dict.fromkeys(range(len(lengths)), empty)
    else:
        states = dict(enumerate(first_states))

    chunk_elements = heads * CHUNK * max(CHUNK * inputs.log_decay.shape[-1], 16 * key_size)
    chunks_per_segment = max(1, SEGMENT_ELEMENTS // chunk_elements)
    segments = zip(*(values.unflatten(0, (-1, CHUNK)).split(chunks_per_segment) for values in padded), strict=True)
    outputs = []
    for number, chunks in enumerate(segments):
        sequences = sequence_of_chunk[number * chunks_per_segment : (number + 1) * chunks_per_segment]
        own_states = {sequence: states[sequence] for sequence in sequences}
        output, new_states = recomputed(_run_segment, sequences, own_states, *chunks)
        states.update(new_states)
        outputs.append(output)
    output = torch.cat(outputs).flatten(0, 1).index_select(0, on_device(places, device))
    return output, torch.stack(list(states.values()))
