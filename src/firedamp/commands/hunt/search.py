"""The hunt's loop: plays new episodes on every driver, notes what they reached, and follows up what went wrong."""

import asyncio
import itertools
import os
from collections import deque
from typing import Any

from firedamp.commands.hunt import features, situations
from firedamp.commands.hunt.dice import Dice
from firedamp.commands.hunt.drawing import Draft
from firedamp.commands.hunt.following_up import FollowUp
from firedamp.commands.hunt.state import HuntState
from firedamp.runner.episodes.confirming import Suspect
from firedamp.runner.episodes.player import Play, Player
from firedamp.runner.load import Load
from firedamp.spec.episode import Episode

_KEPT_PLAYS = 8  # for each that is played at once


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
        self._numbers, self._must_pause = itertools.count(state.hunt.episodes), False
        self._pairs: set[tuple[str, str]] = set()

    async def run(self) -> None:
        player, state = self._player, self._state
        while not state.is_over:
            player.load.show("searching")
            plays = await self._until_a_symptom()
            for play in (play for play in plays if play.symptoms):
                await self._follow_up.of(play, [other for other in plays if other.is_near(play)])
            await player.await_service(plays)

    async def _until_a_symptom(self) -> list[Play]:
        """Plays several episodes at once, and returns the latest. Replays and faults need the target to themselves."""
        player, lanes = self._player, self._player.manifest.workers * self._player.geometry.at_once
        plays, waiting = deque[Play](maxlen=_KEPT_PLAYS * lanes), list[Episode]()

        async def play(episode: Episode, lane: int) -> None:
            plays.append(played := await player.play(episode, lane, lanes, is_replay=False))
            self._note(played)
            self._must_pause |= bool(played.symptoms) or played.was_silent

        async def keep_playing(lane: int) -> None:
            while not (self._must_pause or waiting or self._state.is_over):
                episode = self._draw()
                if episode.fault:
                    waiting.append(episode)
                else:
                    await play(episode, lane)

        self._must_pause = False
        async with asyncio.TaskGroup() as tasks:
            for lane in range(lanes):
                tasks.create_task(keep_playing(lane))
        for episode in waiting:
            await play(episode, 0)
        return list(plays)

    def _draw(self) -> Episode:
        manifest, corpus = self._player.manifest, self._state.hunt.corpus
        dice = Dice(manifest.seed, "episode", next(self._numbers))
        draft = Draft(manifest, self._player.geometry, dice)
        if os.environ.get("GUIDED") and corpus and dice.chance(0.6):
            return draft.changed(corpus[-int(dice.scale(1, len(corpus) + 1))])
        return draft.whole()

    def _note(self, play: Play) -> None:
        scraper, hunt = self._player.load.scraper, self._state.hunt
        reached = situations.of_replies(play, self._player.geometry)
        reached |= situations.of_metrics(scraper.strains, scraper.kv_use.values())
        scraper.strains.clear()
        counts = hunt.situations | {name: hunt.situations.get(name, 0) + 1 for name in sorted(reached)}
        more: dict[str, Any] = {}
        pairs = set(itertools.combinations_with_replacement(sorted(reached), 2))
        if os.environ.get("GUIDED") and pairs - self._pairs:
            more["corpus"] = [*hunt.corpus, play.episode]
        self._pairs |= pairs
        requests = hunt.requests + len(play.records)
        self._state.update(situations=counts, episodes=hunt.episodes + 1, requests=requests, **more)
        self._state.save_now_and_then()
