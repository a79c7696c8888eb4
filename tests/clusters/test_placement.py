"""Which node gets a driver, and which of Ray's errors mean a loss. No Ray is started."""

import asyncio
import pickle
from collections import Counter

import pytest
from ray import exceptions

from firedamp.cluster import actors, nodes, versions
from firedamp.cluster.actor_proxy import result_of
from firedamp.drive.protocols import WorkerLost
from firedamp.record.store import locate
from firedamp.spec.errors import InputError


class FakeCluster:
    """The run is on the first of the nodes that `of` is given."""

    def __init__(self):
        self.nodes, self.deaf, self.versions, self.said, self.now_s = [], set(), {}, [], 0.0

    def add(self, name, cpus):
        self.nodes.append(nodes.Node(name.encode().hex().ljust(56, "0"), name, 1, "host", cpus))

    def of(self, **cpus):
        for name, count in cpus.items():
            self.add(name, count)
        return nodes.Nodes(self.said.append, cluster=self, clock=lambda: self.now_s)

    def own_node_id(self):
        return self.nodes[0].id

    def living(self):
        return self.nodes

    def listens(self, node):
        return node.address not in self.deaf

    def versions_on(self, asked, within_s):
        return {node: versions.ours() | self.versions.get(node.address, {}) for node in asked}


@pytest.fixture
def cluster():
    return FakeCluster()


def placed(chooser, count):
    drivers = Counter()
    for _ in range(count):
        drivers[chooser.choose(drivers)] += 1
    return {node.address: number for node, number in drivers.items()}


@pytest.mark.parametrize(
    ("cpus", "expected"),
    [
        ({"here": 0, "a": 1, "b": 1}, {"a": 1, "b": 1}),
        ({"here": 2, "a": 4, "b": 64}, {"here": 1, "a": 2, "b": 4}),
        ({"here": 0, "a": 0}, {"here": 1}),
    ],
)
def test_the_default_follows_the_nodes_sizes(cluster, cpus, expected):
    chooser = cluster.of(**cpus)
    assert placed(chooser, chooser.default_workers()) == expected


def test_every_node_gets_one_before_any_gets_two_and_the_runs_own_comes_last(cluster):
    chooser = cluster.of(here=64, a=64, b=1)
    assert placed(chooser, 2) == {"a": 1, "b": 1}
    assert placed(chooser, 3) == {"a": 1, "b": 1, "here": 1}


def test_silent_nodes_are_passed_over_for_a_time(cluster):
    chooser = cluster.of(here=0, a=1, b=1)
    chooser.avoid(cluster.nodes[1])
    assert placed(chooser, 2) == {"b": 2}
    cluster.deaf.add("b")
    assert placed(chooser, 2) == {"here": 2}
    cluster.deaf.clear()
    cluster.now_s += nodes.AVOIDED_FOR_S
    assert placed(chooser, 2) == {"a": 1, "b": 1}


@pytest.mark.parametrize("name", ["Python", "Ray", "Firedamp", "generator"])
@pytest.mark.parametrize("node", ["here", "a"])
def test_another_version_is_refused_by_name(cluster, name, node):
    cluster.versions[node] = {name: "99.0"}
    with pytest.raises(InputError) as raised:
        cluster.of(here=0, a=1).check()
    assert f"Ray node {node} (host) has {name} 99.0, and this run has {name} {versions.ours()[name]}" in str(
        raised.value
    )


def test_what_hosts_no_driver_and_pythons_patch_level_do_not_matter(cluster):
    cluster.versions = {"head": {"failure": "none"}, "a": {"Python": versions.ours()["Python"] + "9"}}
    cluster.deaf.add("b")
    (chooser := cluster.of(here=0, head=0, a=1, b=1)).check()
    assert placed(chooser, 2) == {"a": 2}
    assert cluster.said == ["Warning: Ray node b (host) does not answer, and gets no driver."]


def test_a_node_that_joins_later_is_checked_once(cluster):
    (chooser := cluster.of(here=1)).check()
    cluster.add("bad", 1), cluster.add("good", 1)
    cluster.versions["bad"] = {"failure": "ImportError: no"}
    assert placed(chooser, 4) == {"here": 2, "good": 2}
    assert ["bad (host) has no working Firedamp (ImportError: no)" in line for line in cluster.said] == [True]


def actors_own(cause):
    return exceptions.RayTaskError("play", "", cause, proctitle="ray::Driver", pid=1, ip="here")


@pytest.mark.parametrize(
    ("error", "is_gone"),
    [
        (exceptions.ActorDiedError(), True),
        (exceptions.ActorUnavailableError("cut off", None), True),
        (exceptions.ActorUnschedulableError("its node is dead"), True),
        (exceptions.NodeDiedError("dead"), True),
        (exceptions.OutOfMemoryError("full"), True),
        (exceptions.ObjectLostError("00", None, ""), True),
        (exceptions.ActorDiedError(actors_own(ValueError())), False),
        (actors_own(ValueError()).as_instanceof_cause(), False),
        (actors_own(exceptions.ActorDiedError()).as_instanceof_cause(), False),
    ],
    ids=lambda value: type(value).__name__,
)
def test_only_a_lost_process_is_gone(error, is_gone):
    async def call():
        raise error

    with pytest.raises(WorkerLost if is_gone else type(error)):
        asyncio.run(result_of(call()))


def test_a_stores_keys_reach_neither_rays_head_nor_the_drivers(cluster, monkeypatch):
    """The head keeps the arguments of constructors, and each driver is sent the collector's proxy."""
    constructed = []
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "very-secret")
    folder = locate("s3://bucket/run?endpoint_override=http://127.0.0.1:1")
    host = actors.ActorHost(cluster.of(a=1), start=lambda kind, node, *arguments: constructed.append(arguments))
    proxy = host.collector(folder, None, None)
    assert b"very-secret" in pickle.dumps(folder)
    assert b"very-secret" not in pickle.dumps((constructed, proxy))
