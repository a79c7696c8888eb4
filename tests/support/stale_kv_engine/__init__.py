"""The incident with real attention. It needs torch, so it runs in an environment of its own: see `stale_kv.py`."""
