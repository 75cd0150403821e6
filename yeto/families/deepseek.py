"""DeepSeek V3 and Kimi K2, which have latent attention."""

from yeto.families.base import FamilyLayout

LAYOUTS = {
    **dict.fromkeys(("deepseek_v3", "kimi_k2"), FamilyLayout(plain_attention=False)),
    "deepseek_v32": FamilyLayout(plain_attention=False, has_adapter=True),
}
