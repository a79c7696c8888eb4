"""The APIs that a target may speak."""
