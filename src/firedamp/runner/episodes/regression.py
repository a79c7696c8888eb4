"""Plays a scenario's episode, as often as it says, until a fault is proven."""

import math

from firedamp.runner.episodes.confirming import Suspect, confirm
from firedamp.runner.episodes.player import Play, Player
from firedamp.spec.episode import Episode
from firedamp.traffic.episodes import filling

_LEAST_HITS, _BEYOND_CHANCE = 2, 1.5


async def play_regression(player: Player, episode: Episode) -> None:
    if not await _fails(player, episode) and episode.fill_tokens:
        await fill_caches(player, episode.fill_tokens)
        await _fails(player, episode)


async def fill_caches(player: Player, tokens: int) -> None:
    player.load.show("filling the caches")
    await player.play(filling(player.manifest, tokens), arm="flood")


async def _fails(player: Player, episode: Episode) -> bool:
    player.load.show("episode")
    plays, tested = list[Play](), set[tuple[str, tuple[str, ...]]]()
    for _ in range(episode.plays):
        plays.append(play := await player.play(episode, is_replay=False))
        await player.await_service([play])
        if play.proof:
            return True
        for suspect in (Suspect.of(player, play, symptom) for symptom in play.symptoms):
            hits, case = sum(bool(suspect.victims(each)) for each in plays), (suspect.symptom, suspect.watched)
            if hits >= max(_LEAST_HITS, _BEYOND_CHANCE * suspect.by_chance * len(plays)) and case not in tested:
                tested.add(case)
                if await confirm(suspect, math.inf, is_patient=True) or suspect.is_proof:
                    return True
    return False
