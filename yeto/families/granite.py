"""Granite."""

from yeto.families.base import FamilyLayout

LAYOUTS = {
    "granite": FamilyLayout(),
    "granitemoe": FamilyLayout(
        block="block_sparse_moe", router="router.layer.weight", fused=("input_linear.weight", "output_linear.weight")
    ),
}
