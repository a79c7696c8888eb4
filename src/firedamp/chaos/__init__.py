"""Faults, and the back ends that carry them out."""
