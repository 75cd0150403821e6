"""Llama, and the dense models that name their parts as it does."""

from yeto.families.base import FamilyLayout

LAYOUTS = dict.fromkeys(("llama", "mistral", "smollm3"), FamilyLayout())
