"""Hunts in this process, their scripts on a Python that has no packages, and a stand-in for their player."""

import random
import subprocess
import sys
from collections import defaultdict
from types import SimpleNamespace

from support import tiny
from support.runs import Run

import firedamp
from firedamp.record.folder import RunFolder
from firedamp.record.hunt import Geometry, Hunt, Rate, Rates
from firedamp.runner.episodes.player import Play
from firedamp.runner.events import Watcher


def hunt(target, out, **flags):
    flags = {"ray": "off", "seed": 1, "no_floor": True, "duration": 60, "max_findings": 1, "yes": True} | flags
    return Run(firedamp.hunt(target=getattr(target, "url", target), out=out, **flags).folder)


def findings(run):
    return run.summary["hunt"]["findings"]


def script(path, url, timeout_s=600):
    command = [sys.executable, "-I", "-S", str(path), url]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout_s, check=False)


class Gambler:
    """Stands in for a player, on a target that goes wrong as often as `rate_of` says. A play takes a second."""

    geometry, lanes, sent_tokens = Geometry(page_tokens=64), 1, 1000

    def __init__(self, rate_of, seed, symptom="wrong_answer", folder=None):
        self._rate_of, self._random, self._symptom, self.clock_s = rate_of, random.Random(seed), symptom, 0
        self._rates = defaultdict(Rate)
        self.manifest = tiny.manifest(hunt=Hunt(geometry=self.geometry))
        self.timeline = self
        self.load = SimpleNamespace(step="", worker_pool=self, watcher=Watcher(), folder=folder and RunFolder(folder))
        self.load.show = self.load.save_manifest = lambda *_: None

    def usual_share(self, symptom):
        return 0.01

    async def play(self, episode, lane=0, **how):
        self.clock_s += 1
        is_hit = self._random.random() < self._rate_of(episode)
        if how.get("case"):
            arm = how.get("arm", "cross")
            self._rates[arm] = self._rates[arm].plus(is_hit)
        shown = {self._symptom: [self.victim(episode)]} if is_hit else {}
        return Play(episode, dict.fromkeys(episode.sends, tiny.record()), shown)

    def victim(self, episode):
        return next(iter(episode.sends))

    def rates(self):
        """Of the plays that were evidence in a test."""
        return Rates(*(self._rates[arm] for arm in ("cross", "control", "cold")))

    async def await_service(self, plays):
        pass
