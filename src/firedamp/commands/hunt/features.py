"""The features that an episode may have, and how often each is drawn on a given target.

Features crowd each other out, so each episode leaves a random part of them off (Groce et al., "Swarm testing", 2012).
"""

from firedamp.chaos.sender import reference_tokens
from firedamp.commands.hunt.dice import Dice
from firedamp.record.hunt import Geometry
from firedamp.record.manifest import Manifest
from firedamp.traffic.tasks import SMALLEST_CHUNK_TOKENS

_USUAL_SHARES = 0.2, 0.7  # of the features that are on
_CHEAP_S = 0.25  # of prefill; a feature that takes longer is drawn that much less often
_FAULT_WEIGHT = 0.1


def weights(manifest: Manifest, geometry: Geometry) -> dict[str, float]:
    """Returns how likely each feature that this target has is, against the usual."""
    limits = manifest.target.limits
    # On a slow target everything takes long, so cost counts against an ordinary episode's.
    cheap_s = max(_CHEAP_S, geometry.decode_s(100))
    costly = min(0.5, cheap_s / geometry.prefill_s(limits.pool_tokens or reference_tokens(manifest)))
    found = {
        "prefix": 1.8,
        "warm prefix": 1.0,
        "page edges": 1.3 * ((geometry.page_tokens or 0) != 1),
        "chunk edges": 0.7 * ((limits.tokens or SMALLEST_CHUNK_TOKENS * 2) > SMALLEST_CHUNK_TOKENS),
        "pool edges": costly * bool(limits.tokens) / 2,
        "eviction": costly,
        "long prompts": 0.3,
        "long answers": 0.5,
        "equal lengths": 0.8,
        "short prompts": 0.8,
        "burst": 0.6,
        "cancel in upload": 0.4,
        "cancel in prefill": 1.3,
        "cancel in decode": 1.3,
        "retry": 1.5,
        "slow reader": 0.4,
        "unstreamed": 0.8,
        "unpadded": 0.5,
        "tenants": 1.0 * (len(manifest.lasting_tenants) > 1),
        "models": 1.0 * bool(manifest.models or manifest.adapters),
        "APIs": 0.8 * (len(manifest.endpoints) > 1),
        "tools": 0.8 * bool(manifest.tool_use),
        "choices": 0.8,
        "log-probabilities": 0.8,
        "stop strings": 0.8,
        "any replica": 0.5,
        "fault": _FAULT_WEIGHT * bool(manifest.plan),
    }
    return {name: weight for name, weight in found.items() if weight}


def drawn(dice: Dice, weighted: dict[str, float]) -> set[str]:
    share = dice.between(*_USUAL_SHARES)
    return {name for name, weight in weighted.items() if dice.chance(share * weight)}
