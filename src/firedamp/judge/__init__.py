"""Checks, the latency floor and the verdict. Nothing here does I/O or reads answer text."""
