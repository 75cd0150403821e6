"""Qwen 2 to 3.5."""

from yeto.families.base import FamilyLayout

LAYOUTS = {
    **dict.fromkeys(("qwen2", "qwen2_moe"), FamilyLayout()),
    **dict.fromkeys(("qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe"), FamilyLayout(norms_queries_and_keys=True)),
    "qwen3_5_moe": FamilyLayout(plain_attention=False, norm_offset=1.0, norms_queries_and_keys=True, has_adapter=True),
}
