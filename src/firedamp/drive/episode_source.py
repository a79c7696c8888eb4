"""Plays one episode on a driver."""

import asyncio
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from firedamp.drive.driver import Driver
from firedamp.drive.exchange import Exchange
from firedamp.record.hunt import Geometry
from firedamp.record.rows import Arm, Recipe, Record
from firedamp.spec.episode import Episode, Event
from firedamp.traffic.episodes import EPISODE, REPLAY, EpisodeRecipes

LEAST_PATIENCE_S = 10.0  # for silence, where that is to be expected


@dataclass
class EpisodeSource:
    """Returns each request's record by its name, once all have ended."""

    episode: Episode
    geometry: Geometry
    queue_s: float  # that a request may wait behind all the others, which is our doing and no hang
    arm: Arm = "cross"
    is_replay: bool = True  # or else its bystanders are requests of the workload
    expects_silence: bool = False
    case: str | None = None  # what the `watched` requests are evidence in
    watched: Collection[str] = ()

    async def play(self, driver: Driver) -> dict[str, Record]:
        await driver.until_leased()
        recipes = EpisodeRecipes(driver.recipes, self.geometry, driver.serial).of(self.episode)
        exchanges: dict[str, Exchange] = {}
        reached: dict[tuple[str, str], asyncio.Event] = defaultdict(asyncio.Event)

        async def perform(event: Event) -> None:
            if event.anchor:
                await reached[event.anchor, event.stage].wait()
            if event.wait_s:
                await asyncio.sleep(event.wait_s)
            if event.cancel:
                await reached[event.cancel, "sent"].wait()
                exchanges[event.cancel].hang_up()
            elif name := event.send:
                exchange = exchanges[name] = driver.launch(self._tagged(recipes[name], event, driver))
                if not exchange.record.patience_s:
                    exchange.allow_more(self.queue_s)
                exchange.on_answering = reached[name, "answering"].set
                reached[name, "sent"].set()
                await asyncio.shield(exchange.done)
                reached[name, "answering"].set()
                reached[name, "ended"].set()

        events = [asyncio.create_task(perform(event)) for event in self.episode.events]
        try:
            await asyncio.gather(*events)
        finally:
            for task in events:
                task.cancel()
        return {name: exchanges[name].record for name in recipes}

    def _tagged(self, recipe: Recipe, event: Event, driver: Driver) -> Recipe:
        limit = driver.manifest.of_model(recipe.model).target.limits.tokens
        if self.expects_silence or (limit and recipe.prompt_tokens > limit):
            recipe.patience_s = LEAST_PATIENCE_S + self.queue_s
        if event.bystander and not self.is_replay:
            recipe.role, recipe.phase = "workload", driver.manifest.scenario.phases[-1].name
            return recipe
        recipe.sent_by, recipe.trial, recipe.arm = REPLAY if self.is_replay else EPISODE, recipe.episode, self.arm
        recipe.variant = self.case if not self.watched or event.send in self.watched else None
        return recipe
