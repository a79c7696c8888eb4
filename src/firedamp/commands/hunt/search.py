"""The hunt's loop: plays new episodes on every driver, notes what they reached, and follows up what went wrong."""

import asyncio
import itertools

from firedamp.commands.hunt import features, situations, volleys
from firedamp.commands.hunt.dice import Dice
from firedamp.commands.hunt.drawing import Draft
from firedamp.commands.hunt.following_up import FollowUp
from firedamp.commands.hunt.state import HuntState
from firedamp.runner.episodes.confirming import Suspect
from firedamp.runner.episodes.player import Play, Player
from firedamp.runner.load import Load
from firedamp.spec.episode import Episode


async def hunt(load: Load) -> None:
    state = HuntState(load)
    player = await Player.on(load, state.hunt.geometry)
    state.update(geometry=player.geometry)
    follow_up = FollowUp(player, state)
    try:
        await follow_up.of_unfinished()
        if not (episode := state.hunt.suspect):
            await Search(player, state, follow_up).run()
        elif state.hunt.suspected and not state.hunt.findings:
            await follow_up.of_stored(Suspect(player, episode, state.hunt.suspected))
    finally:
        state.save()


class Search:
    def __init__(self, player: Player, state: HuntState, follow_up: FollowUp) -> None:
        self._player, self._state, self._follow_up = player, state, follow_up
        possible = situations.possible(features.weights(player.manifest, player.geometry))
        state.update(situations=dict.fromkeys(possible, 0) | state.hunt.situations)
        self._numbers = itertools.count(state.hunt.episodes)
        self._suspects: list[Suspect] = []
        self._with_faults: list[Episode] = []

    async def run(self) -> None:
        """Plays several episodes at once. A test, a fault and a recovery each get the target to themselves."""
        player = self._player
        while not self._state.is_over:
            player.load.show("searching")
            player.latest.clear()
            async with asyncio.TaskGroup() as tasks:
                for lane in range(player.lanes):
                    tasks.create_task(self._keep_playing(lane))
            while self._with_faults:
                await self._play(self._with_faults.pop(), 0)
            plays = list(player.latest)
            while self._suspects:
                await self._follow_up.of(self._suspects.pop(0), plays)
            await player.await_service(plays)

    async def _keep_playing(self, lane: int) -> None:
        while not (
            self._suspects or self._with_faults or self._state.is_over or any(p.unserved for p in self._player.latest)
        ):
            if (episode := self._draw()).fault:
                self._with_faults.append(episode)
            else:
                await self._play(episode, lane)

    async def _play(self, episode: Episode, lane: int) -> None:
        self._note(play := await self._player.play(episode, lane, is_replay=False))
        if suspect := await self._follow_up.triage(play, lane):
            self._suspects.append(suspect)

    def _draw(self) -> Episode:
        manifest, geometry, number = self._player.manifest, self._player.geometry, next(self._numbers)
        dice = Dice(manifest.seed, "episode", number)
        if volleys.is_due(number, geometry):
            return volleys.volley(manifest, geometry, dice)
        return Draft(manifest, geometry, dice).whole()

    def _note(self, play: Play) -> None:
        scraper, hunt = self._player.load.scraper, self._state.hunt
        reached = situations.of_replies(play, self._player.geometry)
        reached |= situations.of_metrics(scraper.strains, scraper.kv_use.values())
        scraper.strains.clear()
        counts = hunt.situations | {name: hunt.situations.get(name, 0) + 1 for name in sorted(reached)}
        requests = hunt.requests + len(play.records)
        self._state.update(situations=counts, episodes=hunt.episodes + 1, requests=requests)
        self._state.save_now_and_then()
