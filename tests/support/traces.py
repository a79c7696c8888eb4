"""Finds public traces, and writes small ones."""

import json

from support.components import shared_data


def public_trace(name):
    return shared_data(f"traces/{name}")


def mooncake(path, *rows):
    """Writes a Mooncake trace. Each row is its time in ms, its prompt and output lengths, and its ids."""
    names = "timestamp", "input_length", "output_length", "hash_ids"
    path.write_text("".join(json.dumps(dict(zip(names, row, strict=True))) + "\n" for row in rows))
    return path
