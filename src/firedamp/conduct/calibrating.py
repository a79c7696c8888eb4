"""Times cold prompts at several lengths, one at a time, to find the floor."""

import math

from msgspec.structs import replace

from firedamp.drive.crew import Crew
from firedamp.drive.sources import Batch
from firedamp.judge import floor
from firedamp.judge.columns import Columns
from firedamp.judge.outcomes import judge
from firedamp.record.manifest import Manifest
from firedamp.record.rows import to_table
from firedamp.traffic import costs
from firedamp.traffic.recipes import TICKET_TOKENS, Recipes

REPEATS = 3
_LENGTHS = 4
_SPACING = 4


def lengths(manifest: Manifest) -> list[int]:
    """Up to the workload's longest prompt, but at most half the limit, which a hidden pool may undercut."""
    cost = manifest.costs.of(manifest.scenario.tenants[0].name)
    shortest = round(cost.fixed + cost.block)
    top = min(Recipes(manifest).longest_prompt, (manifest.target.limits.tokens or math.inf) / 2)
    steps = [round(max(top, 2 * shortest) / _SPACING**step) for step in range(_LENGTHS)]
    return sorted({tokens if tokens > 1.5 * shortest else shortest for tokens in steps})


async def calibrate(crew: Crew) -> None:
    """An earlier calibration can only be lowered by this one."""
    manifest = crew.manifest
    recipes, tenant = Recipes(manifest), manifest.scenario.tenants[0].name
    # A model that reasons first needs as much room as the workload gives it. Nothing is padded, so others stop early.
    output_tokens = max(TICKET_TOKENS, *(lengths.longest for lengths in recipes.output_lengths))
    output_tokens = min(output_tokens, (manifest.target.context_tokens or 1 << 16) // 4)
    wanted = lengths(manifest) * REPEATS
    batch = [
        recipes.chosen(serial, tenant, "calibration", tokens, output_tokens)
        for serial, tokens in zip(crew.serials.take(len(wanted)), wanted, strict=True)
    ]
    records = await crew.play(Batch(batch))
    judged = Columns(judge(to_table(records), manifest).rows, manifest)
    earlier = (await crew.collector.progress()).calibration
    crew.manifest = replace(
        manifest, calibration=floor.calibrate(judged, earlier), costs=costs.confirm(manifest.costs, records)
    )
    await crew.collector.adopt(crew.manifest)
