"""The collector's CPU for each request, at 50,000 requests a second from 32 drivers, in real time.

Each request arrives as an intent, and seconds later as a result, so about 200,000 are in flight. The batches are
pickled beforehand as they are for Ray, with its serialisers; no Ray is started. Unpickling, judging, segments,
compaction and closing all count, on every thread. Exits 1 if a request costs 20 microseconds or more, if the event loop
stalls for half a second, or if a driver's outbox gets half full.
"""

import argparse
import asyncio
import sys
import tempfile
import time
from collections import deque
from pathlib import Path
from pickle import PickleBuffer
from types import SimpleNamespace
from typing import NamedTuple

import generated
import numpy as np
import pyarrow as pa
from ray import cloudpickle
from ray.util import serialization_addons

from firedamp.cluster.actor_proxy import packed
from firedamp.drive.budget import Budget
from firedamp.drive.collector import Collector
from firedamp.drive.driver import FLUSH_EVERY_S
from firedamp.drive.outbox import MOST_UNSTORED_ROWS
from firedamp.drive.protocols import Checkpoint
from firedamp.record.folder import RunFolder
from firedamp.record.rows import with_columns
from firedamp.runner.load import HEARTBEAT_S

MOST_CPU_US = 20
MOST_STALL_S = 0.5
_TICK_S = 0.01


class Batch(NamedTuple):
    due_s: float
    rows: int
    pickled: bytes
    buffers: list[PickleBuffer]


def use_rays_serialisers() -> None:
    def register(kind: type, reducer: object) -> None:
        cloudpickle.CloudPickler.dispatch[kind] = reducer

    context = SimpleNamespace(
        _register_cloudpickle_reducer=register, _register_cloudpickle_serializer=lambda *_, **__: 0
    )
    serialization_addons.apply(context)


def batches_of(worker: int, drivers: int, count: int, rate: float, mix: str) -> list[Batch]:
    """As in an outbox, a result that is ready by the same flush takes its intent's place."""
    intents, results = generated.requests(worker * count, count, rate / drivers, mix)
    sent_s = np.arange(count) * drivers / rate
    sent, ended = (at_s // FLUSH_EVERY_S for at_s in (sent_s, sent_s + np.minimum(results["total_s"].to_numpy(), 10)))
    rows = pa.concat_tables([intents, results]).combine_chunks()
    rows, batches = with_columns(rows, worker=np.full(len(rows), worker)), []
    flushes = np.concatenate([np.where(ended > sent, sent, -1), ended])
    for flush in range(int(ended.max()) + 1):
        if len(batch := rows.filter(flushes == flush)):
            buffers: list[PickleBuffer] = []
            pickled = cloudpickle.dumps((packed(batch), Checkpoint(worker, batch=len(batches) + 1)), 5, buffers.append)
            batches.append(Batch((flush + worker / drivers) * FLUSH_EVERY_S, len(batch), pickled, buffers))
    return batches


async def drive(collector: Collector, batches: list[Batch], began_at: float) -> int:
    """Returns the most rows that its outbox would have held, those of batches that are overdue included."""
    unstored: deque[tuple[int, int]] = deque()
    most = 0
    for at, batch in enumerate(batches):
        await asyncio.sleep(began_at + batch.due_s - time.monotonic())
        now_s = time.monotonic() - began_at
        most = max(most, sum(n for _, n in unstored) + sum(each.rows for each in batches[at:] if each.due_s <= now_s))
        stored = await collector.accept(*cloudpickle.loads(batch.pickled, buffers=batch.buffers))
        unstored.append((at + 1, batch.rows))
        while unstored and unstored[0][0] <= stored:
            unstored.popleft()
    return most


async def watch(collector: Collector, stalls_s: list[float]) -> None:
    """Asks for progress as a run does, and times each turn of the loop."""
    while True:
        asked_at = time.monotonic()
        if len(stalls_s) % round(HEARTBEAT_S / _TICK_S) == 0:
            cloudpickle.dumps(await collector.progress({("foreign_canary", "fail")}))
        await asyncio.sleep(_TICK_S)
        stalls_s.append(time.monotonic() - asked_at - _TICK_S)


async def collect(collector: Collector, shares: list[list[Batch]]) -> tuple[int, list[float]]:
    await collector.start()
    stalls_s: list[float] = []
    watching, began_at = asyncio.create_task(watch(collector, stalls_s)), time.monotonic()
    held = await asyncio.gather(*(drive(collector, batches, began_at) for batches in shares))
    await collector.close()
    await asyncio.sleep(2 * _TICK_S)
    watching.cancel()
    return max(held), stalls_s


def measure(rate: int, seconds: int, drivers: int, mix: str) -> int:
    use_rays_serialisers()
    count, manifest = rate * seconds // drivers, generated.manifest(duration_s=3600)
    shares = [batches_of(worker, drivers, count, rate, mix) for worker in range(drivers)]
    with tempfile.TemporaryDirectory() as out:
        folder = RunFolder(Path(out))
        folder.create(manifest)
        began_s = time.process_time()
        held, stalls_s = asyncio.run(collect(Collector(folder.path, manifest, Budget(None)), shares))
        cpu_us = 1e6 * (time.process_time() - began_s) / (count * drivers)
        stored = pa.concat_tables(rows.select(["number", "outcome"]) for rows in folder.rows())
    if (
        not len(stored) == len(stored["number"].unique()) == count * drivers
        or "lost" in stored["outcome"].unique().to_pylist()
    ):
        raise SystemExit("the folder does not hold each result once, so the figure would mean nothing")
    print(f"{cpu_us:.1f} microseconds of CPU a request, over {count * drivers:,} requests")
    p99_ms, worst_ms = 1000 * np.quantile(stalls_s, [0.99, 1])
    print(f"the event loop stalled for {p99_ms:.0f} ms at p99, and {worst_ms:.0f} ms at most")
    print(f"a driver held at most {held:,} unstored rows, of the {MOST_UNSTORED_ROWS:,} that it may")
    return int(cpu_us >= MOST_CPU_US or max(stalls_s) >= MOST_STALL_S or held >= MOST_UNSTORED_ROWS / 2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=int, default=50_000)
    parser.add_argument("--seconds", type=int, default=20)
    parser.add_argument("--drivers", type=int, default=32)
    parser.add_argument("--mix", choices=["healthy", "leaking"], default="healthy")
    arguments = parser.parse_args()
    sys.exit(measure(arguments.rate, arguments.seconds, arguments.drivers, arguments.mix))
