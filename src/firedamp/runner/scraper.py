"""Scrapes the target's own metrics into the run folder, for as long as a run lasts."""

import asyncio
import contextlib
from datetime import UTC, datetime

from firedamp.chaos.backends.pods import replicas
from firedamp.drive.timeline import Timeline
from firedamp.record import samples
from firedamp.record.manifest import Manifest
from firedamp.record.samples import Sample
from firedamp.record.store import Location
from firedamp.spec.keys import Keys
from firedamp.wire import engine
from firedamp.wire.client import Client
from firedamp.wire.engine_profile import Strain

_SCRAPES = 120  # of a short run
_EVERY_S = (1.0, 15.0)
_UNTIMED_EVERY_S = 5.0
_PART_EVERY_S = 300.0
_MOST_LABEL_CHARS = 200


class Scraper:
    def __init__(self, manifest: Manifest, keys: Keys, folder: Location, timeline: Timeline) -> None:
        self._target, self._keys, self._folder, self._timeline = manifest.target, keys, folder, timeline
        self.images = manifest.images
        duration_s = manifest.scenario.duration_s
        self._every_s = min(max(duration_s / _SCRAPES, _EVERY_S[0]), _EVERY_S[1]) if duration_s else _UNTIMED_EVERY_S
        if manifest.plays_episodes:
            self._every_s = _EVERY_S[0]
        self._samples: list[Sample] = []
        self._parts = samples.last_part(folder)
        self.kv_use: dict[str, float] = {}  # the latest, by node
        self.strains: set[Strain] = set()  # seen since it was last emptied
        self._strain: dict[tuple[str, Strain], float] = {}  # the latest, by node

    async def run(self) -> None:
        """Until it is cancelled. Each node has its own turn, so that a frozen one holds no other up."""
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._follow_all(group))
                while True:
                    await asyncio.sleep(_PART_EVERY_S)
                    await asyncio.to_thread(self._write)
        finally:
            self._write()

    async def _follow_all(self, group: asyncio.TaskGroup) -> None:
        """Pods come and go, and the address of one that has gone may be given to a stranger."""
        following: dict[tuple[str, str], asyncio.Task[None]] = {}
        while True:
            nodes = await asyncio.to_thread(replicas.current, self._target)
            self.images = replicas.images(nodes, self.images)
            urls = {node.name: node.url for node in nodes if node.url}
            urls |= {pod.name: pod.url for pod in replicas.pods_of(nodes) if pod.url}
            urls |= {} if self._target.url in urls.values() else {"target": self._target.url}
            for node, url in following.keys() - urls.items():
                following.pop((node, url)).cancel()
                self.kv_use.pop(node, None)
            following |= {each: group.create_task(self._follow(*each)) for each in urls.items() - following.keys()}
            if not self._target.kubernetes:
                return
            await asyncio.sleep(self._every_s)

    async def _follow(self, node: str, url: str) -> None:
        async with Client.to(self._target, self._keys, url) as client:
            metrics = engine.Metrics(client, None)
            while True:
                metrics.key = self._keys.of(self._keys.first_tenant)  # which may have been renewed
                status, page, _ = await metrics.page()
                if status is not None and status < 500 and status not in (200, 429):
                    return  # it has none, or none for us
                self.kv_use.pop(node, None)
                if status == 200:
                    self._note(node, page)
                await asyncio.sleep(self._every_s)

    def _note(self, node: str, page: bytes) -> None:
        when, redact = (datetime.now(UTC), self._timeline.clock_s), self._keys.redact
        found = engine.samples_in(page)
        for strain, value in engine.strain_in(found).items():
            if value > self._strain.get((node, strain), value):
                self.strains.add(strain)
            self._strain[node, strain] = value
        for sample in found:
            labels = {name: redact(value)[:_MOST_LABEL_CHARS] for name, value in sample.labels.items()}
            self._samples.append(Sample(*when, node, redact(sample.name), labels, sample.value))
        if (use := engine.kv_use_in(page)) is not None:
            self.kv_use[node] = use
            self._samples.append(Sample(*when, node, samples.KV_USE, {}, use))

    def _write(self) -> None:
        taken, self._samples = self._samples, []
        self._parts += 1
        with contextlib.suppress(OSError):  # the rows matter more, and will tell of a full disk
            if taken:
                samples.write(self._folder, self._parts, taken)
