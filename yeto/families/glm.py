"""GLM-4 MoE and GLM-5."""

from yeto.families.base import FamilyLayout

LAYOUTS = {
    **dict.fromkeys(("glm4_moe", "glm_moe_dsa"), FamilyLayout()),
    "glm5_next": FamilyLayout(clamps_up_projection=True, engine_keeps_gate_up_fused=True),
}
