"""Takes what went wrong in a play to a finding: confirms it, shrinks it, and writes its files."""

import asyncio
import dataclasses
import math
from collections import Counter

from msgspec.structs import replace

from firedamp.chaos.faults.evict_and_revisit import flood_tokens
from firedamp.commands.hunt.needs import needs
from firedamp.commands.hunt.shrinking import Shrinker
from firedamp.commands.hunt.state import HuntState
from firedamp.commands.hunt.strengthening import strengthened
from firedamp.drive.episode_source import LEAST_PATIENCE_S
from firedamp.judge.stats.wilson import wilson
from firedamp.judge.symptoms import NEED_A_CONTROL
from firedamp.record.hunt import HuntFinding, Rates
from firedamp.report import hunt_words
from firedamp.report.repro.race_files import remove_race_files, write_race_files
from firedamp.report.repro.sighting import expected_and_received
from firedamp.runner.episodes.confirming import Suspect, confirm, is_worth_a_test
from firedamp.runner.episodes.player import Play, Player, queue_s
from firedamp.runner.episodes.regression import fill_caches

_MOST_IN_VAIN = 0.3  # of the time goes to usual suspects that come to nothing, and as much to rare ones
_VARIATIONS, _MOST_VARIATIONS = 5, 60
_STORED_PLAYS = 10
_WEDGE = "no_recovery"
_EXPECTED_HITS, _FEWEST_PLAYS, _MOST_PLAYS = 5, 10, 100  # of a script or a regression, at the lowest likely rate


def _has_the_cause(known: HuntFinding, found: HuntFinding) -> bool:
    """Whether a finding that has been shrunk only repeats a known one, whose files show at least as much."""
    is_as_grave = known.symptom == found.symptom or found.symptom in NEED_A_CONTROL
    return known.is_shrunk and found.is_shrunk and is_as_grave and known.needs.keys() == found.needs.keys()


class FollowUp:
    def __init__(self, player: Player, state: HuntState) -> None:
        self._player, self._state = player, state
        self._began_s, player.on_wedge = player.clock_s, self._of_wedge
        self._sightings: Counter[str] = Counter()
        self._in_vain_s = {False: 0.0, True: 0.0}  # by whether the symptom is rare

    async def triage(self, play: Play, lane: int) -> Suspect | None:
        """Returns a play's gravest symptom if it is new and worth a test. Other episodes may go on meanwhile."""
        player = self._player
        for symptom in play.symptoms:
            suspect, began_s = dataclasses.replace(Suspect.of(player, play, symptom), lane=lane), player.clock_s
            if self._is_known(suspect):
                continue
            if not (self._has_time_for(suspect) or self._is_first_proof(suspect)):
                self._state.update(untested=self._state.hunt.untested + (not suspect.is_proof))
                return None
            if suspect.is_rare or await is_worth_a_test(suspect):
                return suspect
            self._dismiss(suspect, (player.clock_s - began_s) / player.lanes)
        return None

    def _has_time_for(self, suspect: Suspect) -> bool:
        is_owed = self._in_vain_s[suspect.is_rare] <= _MOST_IN_VAIN * (self._player.clock_s - self._began_s)
        return is_owed and (suspect.is_rare or not self._state.is_over)

    def _is_first_proof(self, suspect: Suspect) -> bool:
        return suspect.is_proof and all(found.symptom != suspect.symptom for found in self._state.hunt.findings)

    def _dismiss(self, suspect: Suspect, after_s: float) -> None:
        self._in_vain_s[suspect.is_rare] += after_s
        self._state.update(dismissed=self._state.hunt.dismissed + (not suspect.is_proof))

    def _is_known(self, suspect: Suspect) -> bool:
        """Whether the episode has all that a known fault needs. A proof is then counted as one more sighting of it."""
        has, findings = needs(suspect.episode, self._player.geometry).keys(), list(self._state.hunt.findings)
        for at, found in enumerate(findings):
            is_alike = found.symptom == suspect.symptom or not suspect.is_proof
            if found.rates.played.hits and found.needs.keys() <= has and is_alike:
                findings[at] = replace(found, sightings=found.sightings + suspect.is_proof)
                self._state.update(findings=findings)
                return True
        return False

    async def of(self, suspect: Suspect, plays: list[Play]) -> None:
        """Tests a suspect on the idle target. `plays` are the latest, among which its cause may be."""
        if self._is_known(suspect) or self._state.has_enough:
            return
        assert suspect.last_hit
        player, began_s = self._player, self._player.clock_s
        found, around = self._found(suspect, Rates()), [play for play in plays if play.is_near(suspect.last_hit)]
        if self._is_first_proof(suspect):
            await self._keep(found)  # at once, since a wedged target may end the hunt
        player.load.show(f"confirming {suspect.symptom}")
        await player.await_service(around)
        # One garbled answer may be two slips at once. Each further sighting makes a fault likelier.
        self._sightings[suspect.symptom] += 1
        variations = min(_MOST_VARIATIONS, _VARIATIONS * self._sightings[suspect.symptom] ** 2)
        variations = _MOST_VARIATIONS if suspect.is_proof else variations
        forms = await strengthened(suspect, around, variations, self._until_s()) if suspect.is_rare else [suspect]
        until_s = self._until_s()
        for form in forms:
            if rates := await confirm(form, until_s, is_patient=form.replays.are_beyond_chance):
                await self._shrink(form, rates, found)
                return
        if forms and suspect.is_rare and not suspect.is_proof and suspect.replays.are_beyond_chance:
            self._state.update(unsettled=self._state.hunt.unsettled + 1)
        elif player.clock_s < until_s:
            self._dismiss(suspect, player.clock_s - began_s)
        else:
            self._state.update(untested=self._state.hunt.untested + (not suspect.is_proof))

    def _until_s(self) -> float:
        return max(self._state.ends_s, self._player.clock_s + self._state.hunt.per_finding_s)

    async def _of_wedge(self, play: Play) -> None:
        """Keeps the episode after which the target served no more, unless a finding has it already."""
        if not any(found.symptom in ("hang", _WEDGE) for found in self._state.hunt.findings):
            sighting = play._replace(symptoms={_WEDGE: play.unserved})
            await self._keep(self._found(Suspect(self._player, play.episode, _WEDGE, sighting), Rates()))

    async def of_unfinished(self) -> None:
        """Shrinks the finding that a stopped hunt was shrinking."""
        for number, found in enumerate(self._state.hunt.findings):
            if found.rates.played.hits and not found.is_shrunk:
                suspect = Suspect(self._player, found.episode, found.symptom, watched=tuple(found.watched))
                if await suspect.shows_within(found.episode.plays):
                    await self._shrink(suspect, found.rates, found, number)

    async def of_stored(self, suspect: Suspect) -> None:
        """Follows up the traffic around a finding of an earlier run, whose caches may have been full."""
        player = self._player
        for fills in False, True:
            if fills:
                await fill_caches(player, flood_tokens(player.manifest))
            player.load.show(f"confirming {suspect.symptom}")
            if await suspect.shows_within(_STORED_PLAYS):
                await self.of(suspect, [])
            if any(found.rates.played.hits for found in self._state.hunt.findings):
                return

    async def _shrink(self, suspect: Suspect, rates: Rates, first: HuntFinding, number: int | None = None) -> None:
        player, origin = self._player, ("first_request", "after_requests", "after_s")
        kept = {name: getattr(first, name) for name in origin} | {
            "first_events": max(first.first_events, suspect.episode.size)
        }
        number = await self._keep(replace(self._found(suspect, rates), **kept), number)
        player.load.watcher.say(f"Confirmed: {suspect.symptom} in {rates.played} replays. Shrinking it.")
        player.load.show(f"shrinking, {suspect.episode.size} events")
        shrunk = await Shrinker(suspect, rates, player.clock_s + self._state.hunt.per_finding_s).shrink()
        found = replace(self._found(shrunk.suspect, shrunk.rates), is_shrunk=True, is_minimal=shrunk.is_minimal, **kept)
        number = await self._keep(found, number)
        player.load.watcher.say(f"Finding {number + 1}: {hunt_words.finding(self._state.hunt.findings[number])}")

    def _found(self, suspect: Suspect, rates: Rates) -> HuntFinding:
        player, play = self._player, suspect.last_hit
        assert play
        victim, lowest = play.records[suspect.victims(play)[0]], wilson(rates.played.hits, rates.played.plays)[0]
        plays = min(_MOST_PLAYS, max(_FEWEST_PLAYS, math.ceil(_EXPECTED_HITS / lowest))) if lowest else _MOST_PLAYS
        fill_tokens = min(player.sent_tokens, flood_tokens(player.manifest))
        events = [replace(event, bystander=False) for event in suspect.episode.events]
        expected, received = expected_and_received(player.manifest, victim, play.records, suspect.symptom)
        return HuntFinding(
            symptom=suspect.symptom,
            watched=[name for name in suspect.watched if name in suspect.episode.sends],
            episode=suspect.episode.with_events(events, plays=plays, fill_tokens=fill_tokens),
            rates=rates,
            needs=needs(suspect.episode, player.geometry),
            first_events=suspect.episode.size,
            first_request=victim.request_id,
            after_requests=self._state.hunt.requests,
            after_s=round(self._state.spent_s, 1),
            expected=expected,
            received=received,
        )

    async def _keep(self, found: HuntFinding, number: int | None = None) -> int:
        """Stores a finding in place of an earlier form of it, or adds it to one with the same cause."""
        player, findings = self._player, list(self._state.hunt.findings)
        same = next((at for at, each in enumerate(findings) if at != number and _has_the_cause(each, found)), None)
        if same is not None and number == len(findings) - 1:
            findings[same] = replace(findings[same], sightings=findings[same].sightings + 1)
            await asyncio.to_thread(remove_race_files, findings.pop(), player.load.folder)
            number = same
        else:
            unreplayed = (at for at, f in enumerate(findings) if f.symptom == found.symptom and not f.rates.played.hits)
            number = next(unreplayed, len(findings)) if number is None else number
            patience = LEAST_PATIENCE_S + queue_s(found.episode, player.geometry)
            files = await asyncio.to_thread(
                write_race_files, found, number + 1, player.manifest, player.load.folder, patience
            )
            findings[number : number + 1] = [replace(found, files=files)]
        self._state.update(findings=findings)
        self._state.save()
        return number
