"""Flush cache: has each engine empty its prefix cache."""

from firedamp.chaos.engine_hooks import EngineHookFault
from firedamp.chaos.fault import register_fault
from firedamp.wire.engine import Hook


@register_fault
class FlushCache(EngineHookFault):
    name = "flush-cache"
    # SGLang's, then vLLM's, which it offers in development mode only.
    hooks = Hook("/flush_cache", "?timeout=5"), Hook("/reset_prefix_cache")
