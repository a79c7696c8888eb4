"""Plays episodes, judges each play, and confirms what went wrong. `hunt` and `run` both do."""
