"""Abort all: has each engine drop every request that it holds."""

from firedamp.chaos.engine_hooks import EngineHookFault
from firedamp.chaos.fault import register_fault
from firedamp.wire.engine import Hook


@register_fault
class AbortAll(EngineHookFault):
    name = "abort-all"
    # SGLang's, then vLLM's, which it offers in development mode only.
    hooks = Hook("/abort_request", body={"abort_all": True}), Hook("/abort_requests", body={})
