"""gpt-oss, as vLLM loads it.

Its loader takes a quantized expert only under vLLM's own names, as [in, out], and with the gate and the up projection
still interleaved. It also renames `self_attn`, so no target would match the attention.
"""

from yeto.families.base import FamilyLayout

LAYOUTS = {
    "gpt_oss": FamilyLayout(
        plain_attention=False, norm_offset=None, projections=("w13_weight", "w2_weight"), transposes_codes=True
    )
}
