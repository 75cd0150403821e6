"""Linear attention over a packed row. A branch goes on from its prompt's state, so sharing the prompt is exact."""

import torch
from torch.nn.functional import pad

from yeto.modeling.attention import Row
from yeto.modeling.kernels.delta_rule import DeltaInputs
from yeto.modeling.recompute import recomputed


def convolve_row(values: torch.Tensor, weight: torch.Tensor, row: Row) -> torch.Tensor:
    """Values are [all tokens, channels], and the weight is [channels, width]."""
    history = row.layout.history(weight.shape[1] - 1)

    def convolve(values: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        with_history = pad(values, (0, 0, 0, 1)).index_select(0, history.tokens)
        return row.kernels.convolution(with_history, weight, history.boundaries).index_select(0, history.own)

    return recomputed(convolve, values, weight)


def convolve_own_heads(states: torch.Tensor, weight: torch.Tensor, row: Row) -> torch.Tensor:
    """From [own tokens, heads, size] to [all tokens, own heads, size]. The weight is [heads * size, 1, width]."""
    heads, size = states.shape[1:]
    own_weight = weight.view(heads, size, -1)[row.own_heads(heads)].flatten(0, 1)
    return convolve_row(row.split_by_heads(states).flatten(1), own_weight, row).view(row.layout.length, -1, size)


def delta_rule_over_row(inputs: DeltaInputs, row: Row) -> torch.Tensor:
    """The inputs have all tokens."""
    rule = row.kernels.delta_rule
    branching = row.layout.branching
    if branching is None:
        return rule(inputs, row.layout.boundaries, None)[0]
    root_outputs, root_states = rule(inputs.select(branching.root_tokens), branching.roots, None)
    first_states = root_states.index_select(0, branching.root_of_branch)
    branch_outputs, _ = rule(inputs.select(branching.branch_tokens), branching.branches, first_states)
    return torch.cat([root_outputs, branch_outputs]).index_select(0, branching.row_order)
