"""Granite."""

from yeto.families.base import FamilyLayout

LAYOUTS = dict.fromkeys(("granite", "granitemoe"), FamilyLayout())
