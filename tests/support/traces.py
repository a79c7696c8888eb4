"""Public traces, read where they lie, and small ones written out by hand."""

import json
from pathlib import Path

from support.components import require


def public_trace(name):
    path = Path(__file__).parents[3] / "shared/data/traces" / name
    require(path.is_file(), str(path))
    return path


def mooncake(path, *rows):
    """Each row is its time in ms, its prompt and output lengths, and its ids."""
    names = "timestamp", "input_length", "output_length", "hash_ids"
    path.write_text("".join(json.dumps(dict(zip(names, row, strict=True))) + "\n" for row in rows))
    return path
