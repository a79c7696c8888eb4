"""Plays a scenario's episode, as often as it says, until a fault is proven."""

import math

from firedamp.runner.episodes.confirming import Suspect, confirm, is_worth_a_test
from firedamp.runner.episodes.player import Player
from firedamp.spec.episode import Episode
from firedamp.traffic.episodes import filling


async def play_regression(player: Player, episode: Episode) -> None:
    if not await _fails(player, episode) and episode.fill_tokens:
        await fill_caches(player, episode.fill_tokens)
        await _fails(player, episode)


async def fill_caches(player: Player, tokens: int) -> None:
    player.load.show("filling the caches")
    await player.play(filling(player.manifest, tokens), arm="flood")


async def _fails(player: Player, episode: Episode) -> bool:
    player.load.show("episode")
    for _ in range(episode.plays):
        play = await player.play(episode, is_replay=False)
        await player.await_service([play])
        for symptom in play.symptoms:
            suspect = Suspect.of(player, play, symptom)
            if await is_worth_a_test(suspect, math.inf) and (suspect.is_proof or await confirm(suspect, math.inf)):
                return True
    return False
