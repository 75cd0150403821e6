"""GLM-4 MoE and GLM-5."""

from yeto.families.base import FamilyLayout

LAYOUTS = {
    "glm4_moe": FamilyLayout(),
    "glm_moe_dsa": FamilyLayout(plain_attention=False, has_adapter=True),
    "glm5_next": FamilyLayout(
        plain_attention=False, clamps_up_projection=True, engine_keeps_gate_up_fused=True, has_adapter=True
    ),
}
