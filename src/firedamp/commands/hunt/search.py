"""The hunt's loop: plays a new episode on each driver, notes what they reached, and follows up what went wrong."""

import itertools
import os
from typing import Any

from msgspec.structs import replace

from firedamp.commands.hunt import features, situations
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
    try:
        if (episode := state.hunt.suspect) and state.hunt.suspected:
            await FollowUp(player, state).of_stored(Suspect(player, episode, state.hunt.suspected))
        else:
            await Search(player, state).run()
    finally:
        state.save()


class Search:
    def __init__(self, player: Player, state: HuntState) -> None:
        self._player, self._state, self._follow_up = player, state, FollowUp(player, state)
        possible = situations.possible(features.weights(player.manifest, player.geometry))
        state.update(situations=dict.fromkeys(possible, 0) | state.hunt.situations)
        self._pairs: set[tuple[str, str]] = set()

    async def run(self) -> None:
        player, state, earlier = self._player, self._state, list[Play]()
        while not state.is_over:
            player.load.show("searching")
            numbers = range(state.hunt.episodes, state.hunt.episodes + player.manifest.workers)
            plays = await player.play([self._draw(number) for number in numbers], is_replay=False)
            self._note(plays)
            for play in plays:
                await self._follow_up.of(play, [*earlier, *plays])
            await player.await_service(plays)
            earlier = plays
            state.save_now_and_then()

    def _draw(self, number: int) -> Episode:
        manifest, corpus = self._player.manifest, self._state.hunt.corpus
        dice = Dice(manifest.seed, "episode", number)
        draft = Draft(manifest, self._player.geometry, dice)
        if os.environ.get("GUIDED") and corpus and dice.chance(0.6):
            return draft.changed(corpus[-int(dice.scale(1, len(corpus) + 1))])
        episode = draft.whole()
        # A fault strikes all that are played at once, so only one of them has any.
        return replace(episode, fault=None) if number % manifest.workers else episode

    def _note(self, plays: list[Play]) -> None:
        scraper, hunt = self._player.load.scraper, self._state.hunt
        counts, of_metrics = dict(hunt.situations), situations.of_metrics(scraper.strains, scraper.kv_use.values())
        scraper.strains.clear()
        more: dict[str, Any] = {}
        for play in plays:
            reached = situations.of_replies(play, self._player.geometry) | of_metrics
            for situation in reached:
                counts[situation] = counts.get(situation, 0) + 1
            pairs = set(itertools.combinations_with_replacement(sorted(reached), 2))
            if os.environ.get("GUIDED") and pairs - self._pairs:
                more["corpus"] = [*hunt.corpus, play.episode]
            self._pairs |= pairs
        requests = hunt.requests + sum(len(play.records) for play in plays)
        self._state.update(situations=counts, episodes=hunt.episodes + len(plays), requests=requests, **more)
