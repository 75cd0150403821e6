"""Qwen 2 to 3.5."""

from yeto.families.base import FamilyLayout

LAYOUTS = {
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe"), FamilyLayout()),
    "qwen3_5_moe": FamilyLayout(plain_attention=False, norm_offset=1.0),
}
