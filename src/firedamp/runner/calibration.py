"""Times cold prompts at several lengths, one at a time, to find the floor."""

import math
from dataclasses import dataclass

from msgspec.structs import replace

from firedamp.chaos.sender import reference_tokens
from firedamp.drive.driver import Driver
from firedamp.drive.sources import Batch
from firedamp.drive.worker_pool import WorkerPool
from firedamp.judge import floor
from firedamp.judge.columns import Columns
from firedamp.judge.edge import safe_length
from firedamp.judge.outcomes import judge
from firedamp.record.manifest import Manifest
from firedamp.record.rows import Record, to_table
from firedamp.traffic import costs
from firedamp.traffic.recipes import Recipes
from firedamp.traffic.tasks import AUDITED_TOKENS

REPEATS = 3
_LENGTHS = 4
_SPACING = 4


def lengths(manifest: Manifest, longest: int = 0) -> list[int]:
    """Up to the workload's longest prompt, but at most half the limit, which a hidden pool may undercut."""
    cost = manifest.costs.of(manifest.lasting_tenants[0])
    shortest = round(cost.fixed + cost.block)
    if manifest.plan or manifest.audit:  # these send longer prompts than a short workload does
        longest = max(longest, safe_length(reference_tokens(manifest) / 4))
    longest = max(longest, Recipes(manifest).longest_prompt, AUDITED_TOKENS * manifest.plays_episodes)
    top = min(longest, (manifest.target.limits.tokens or math.inf) / 2)
    steps = [round(max(top, 2 * shortest) / _SPACING**step) for step in range(_LENGTHS)]
    return sorted({tokens if tokens > 1.5 * shortest else shortest for tokens in steps})


@dataclass
class Timing:
    lengths: list[int]
    model: str | None = None

    async def play(self, driver: Driver) -> list[Record]:
        recipes = driver.recipes.of(self.model)
        tenant, deadline = recipes.manifest.lasting_tenants[0], driver.manifest.scenario.deadline
        batch = [recipes.chosen(driver.serial(), tenant, "calibration", n, recipes.answer_tokens) for n in self.lengths]
        for recipe in batch:
            recipe.patience_s = deadline.for_short_probe(recipe.prompt_tokens, recipe.output_tokens)
        return await Batch(batch).play(driver)


async def calibrate(worker_pool: WorkerPool, longest: int = 0) -> None:
    """An earlier calibration can only be lowered by this one."""
    manifest = worker_pool.manifest
    records: list[Record] = []
    learnt = {}
    for name, seen in manifest.by_model().items():
        timed = await worker_pool.play(Timing(lengths(seen, longest) * REPEATS, name))
        records, learnt[name] = records + timed, costs.confirm(seen.costs, timed)
    judged = Columns(judge(to_table(records), manifest).rows, manifest)
    earlier = (await worker_pool.collector.progress()).calibration
    models = {name: replace(model, costs=learnt[name]) for name, model in manifest.models.items()}
    calibration = floor.calibrate(judged, earlier)
    worker_pool.manifest = replace(manifest, calibration=calibration, costs=learnt[None], models=models)
    await worker_pool.collector.adopt(worker_pool.manifest)
