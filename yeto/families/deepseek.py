"""DeepSeek V3 and Kimi K2."""

from yeto.families.base import FamilyLayout

LAYOUTS = dict.fromkeys(("deepseek_v3", "deepseek_v32", "kimi_k2"), FamilyLayout())
