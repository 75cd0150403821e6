"""A model's own attention, a block of queries at a time. At 32,000 tokens, all its scores would fit on no card."""

import functools
import sys
from typing import Any

import torch
import transformers
from transformers.masking_utils import eager_mask

from yeto.families.attention import EAGER_BLOCK, IN_BLOCKS
from yeto.modeling.recompute import recomputed


def _attend_in_blocks(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    eager = functools.partial(sys.modules[type(module).__module__].eager_attention_forward, module, **options)
    length = query.shape[2]
    has_values_by_query = any(torch.is_tensor(option) and option.dim() > 2 for option in options.values())
    if attention_mask is None or has_values_by_query:
        return eager(query, key, value, attention_mask)[0], None

    def attend(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = eager(queries, keys, values, mask)[0]
        return output

    size = min(EAGER_BLOCK, -(-length // 2))  # always two at least, so that the model check covers this
    blocks = zip(query.split(size, dim=2), attention_mask.split(size, dim=2), strict=True)
    return torch.cat([recomputed(attend, queries, key, value, mask) for queries, mask in blocks], dim=1), None


transformers.AttentionInterface.register(IN_BLOCKS, _attend_in_blocks)
transformers.AttentionMaskInterface.register(IN_BLOCKS, eager_mask)


def attend_in_blocks(model: Any) -> None:
    """For a model that torch's fused attention cannot compute, if it lets its attention be replaced."""
    text = model.config.get_text_config()
    has_eager_function = hasattr(sys.modules[type(model).__module__], "eager_attention_forward")
    if text._attn_implementation == "eager" and model._supports_attention_backend and has_eager_function:
        text._attn_implementation = IN_BLOCKS
