"""Judges the steps of a capacity search, and the search as a whole."""
