"""Drivers send recipes and the collector stores their records. Nothing here knows of Ray."""
