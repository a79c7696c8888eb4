"""Targets, scenarios and fault plans: their types, and how they are read."""
