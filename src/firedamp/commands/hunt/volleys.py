"""Draws volleys: episodes of short requests a few decode steps apart, each with options of its own.

In other episodes, prompts differ in length and share their options with their prefix. So two unlike requests seldom
start or end within a few steps of each other, which is when one can spoil the other's state in a batch.
"""

from firedamp.commands.hunt import features
from firedamp.commands.hunt.dice import Dice
from firedamp.commands.hunt.shapes import Shapes
from firedamp.record.hunt import Geometry
from firedamp.record.manifest import Manifest
from firedamp.spec.episode import Episode, Event

_EVERY = 4  # episodes
_OPTIONS = "tenants", "models", "APIs", "tools", "choices", "log-probabilities", "stop strings", "unstreamed"
_ON_SHARE, _REQUESTS_SHARE = 0.6, 0.6
_REQUESTS, _STEPS_APART = 10, (2, 10)


def is_due(number: int, geometry: Geometry) -> bool:
    """A target that doesn't batch gets none."""
    return number % _EVERY == 1 and geometry.at_once > 1


def volley(manifest: Manifest, geometry: Geometry, dice: Dice) -> Episode:
    possible = features.weights(manifest, geometry)
    on = {name for name in _OPTIONS if name in possible and dice.chance(_ON_SHARE)}
    shapes = Shapes(manifest, geometry, dice, on, _REQUESTS_SHARE)
    apart_s = geometry.output_token_s * dice.scale(*_STEPS_APART)
    events = [
        Event(send=f"q{at + 1}", wait_s=round(at * apart_s, 3), request=shapes.short()) for at in range(_REQUESTS)
    ]
    wait_s = round(dice.between(0, _REQUESTS * apart_s), 3)
    events.append(Event(send=f"q{_REQUESTS + 1}", wait_s=wait_s, request=shapes.bystander(), bystander=True))
    return Episode(events=events, one_replica=True)
