"""Reads recorded traffic, for replay."""
