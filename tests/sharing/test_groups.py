"""Who may share with whom, whom the target can tell apart, and which audits follow."""

import pytest
from msgspec.structs import replace
from support import tiny

from firedamp.drive.bodies import Bodies
from firedamp.experiments.reuse_plan import plan_reuse_audits
from firedamp.record.rows import Mark
from firedamp.runner.consent import check_allowed
from firedamp.spec.errors import InputError
from firedamp.spec.keys import Keys
from firedamp.spec.scenario import Change, Phase, Tenant
from firedamp.spec.sharing import groups_by_phase, groups_seen_by_target, identities
from firedamp.spec.target import Target, groups_by
from firedamp.traffic.recipes import Recipes

PEOPLE = [
    Tenant("ann", org="acme", team="search"),
    Tenant("abe", org="acme", team="search"),
    Tenant("amy", org="acme", team="legal"),
    Tenant("gus", org="globex", team="legal"),
    Tenant("sol"),
]
EVERY_CONDITION = ["calm", "load", "eviction", "fault", "endpoints", "unsalted"]


def together(groups):
    members = {}
    for tenant, group in groups.items():
        members.setdefault(group, []).append(tenant)
    return " | ".join(map(" ".join, members.values()))


def changing(*changes, **fields):
    phases = [Phase(f"p{at}", 1, concurrency=1, change=change) for at, change in enumerate([None, *changes])]
    return tiny.scenario(tenants=PEOPLE, phases=phases, **fields)


@pytest.mark.parametrize(
    ("sharing", "kept_apart", "expected"),
    [
        ("user", [], "ann | abe | amy | gus | sol"),
        ("team", [], "ann abe | amy | gus | sol"),
        ("org", [], "ann abe amy | gus | sol"),
        ("everyone", [], "ann abe amy gus sol"),
        ("org", ["legal"], "ann abe | amy | gus | sol"),
        ("org", ["abe"], "ann amy | abe | gus | sol"),
        ("everyone", ["legal"], "ann abe sol | amy | gus"),
        ("everyone", ["acme"], "ann abe amy | gus sol"),
        ("user", ["acme"], "ann | abe | amy | gus | sol"),
    ],
)
def test_scopes_and_exceptions(sharing, kept_apart, expected):
    assert together(groups_by_phase(changing(sharing=sharing, kept_apart=kept_apart))[0]) == expected


def test_changes_hold_from_their_phase_on():
    changes = Change(merge=["sol", "globex"]), Change(leave="sol"), Change(leave="abe"), Change(revoke="gus")
    *by_phase, first = groups_by_phase(changing(*changes))
    assert list(map(together, by_phase)) == [
        "ann abe amy | gus | sol",
        "ann abe amy | gus sol",
        "ann abe amy | gus | sol",
        *["ann amy | abe | gus | sol"] * 2,
    ]
    assert first == by_phase[0]
    assert by_phase[1]["gus"] == by_phase[2]["gus"] == first["sol"] != by_phase[2]["sol"]


def test_those_kept_apart_merge_only_by_their_own_name():
    scenario = changing(Change(merge=["acme", "sol"]), Change(merge=["sol", "amy"]), kept_apart=["legal"])
    assert list(map(together, groups_by_phase(scenario)[1:3])) == ["ann abe sol | amy | gus", "ann abe amy sol | gus"]


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"kept_apart": ["leagl"]}, "did you mean 'legal'"),
        ({"phases": [Phase("p", 1, rate=1, change=Change(leave="acme"))]}, "nobody is named 'acme'"),
        ({"phases": [Phase("p", 1, rate=1, change=Change(revoke="ann"))]}, "list ann after another"),
        ({"phases": [Phase("p", 1, rate=1, weights={"an": 2})]}, "did you mean 'ann'"),
    ],
)
def test_a_name_that_is_nobodys_is_refused(fields, error):
    with pytest.raises(ValueError, match=error):
        tiny.scenario(tenants=PEOPLE, **fields)


def test_ways_to_tell_a_group():
    assert [groups_by(text) for text in (" Cache-Salt", "header: X-Org")] == ["cache_salt", "header:X-Org"]
    for wrong in "header", "salt", "credential:x", "header:a b":
        with pytest.raises(ValueError, match="header"):
            groups_by(wrong)


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ({}, "ann abe amy gus sol"),
        ({"api_key_env": ["A"]}, "ann abe amy gus sol"),
        ({"api_key_env": ["A", "SAME_AS_A"]}, "ann abe amy gus sol"),
        ({"api_key_env": ["A", "B"]}, "ann abe amy gus sol"),  # acme holds both keys
        ({"api_key_env": ["A", "B", "C", "D"]}, "ann abe amy sol | gus"),
        ({"groups_by": "cache_salt"}, "ann abe amy | gus | sol"),
        ({"groups_by": "cache_salt", "body": {"cache_salt": "one"}}, "ann abe amy gus sol"),
        ({"groups_by": "header:X-Org"}, "ann abe amy | gus | sol"),
        ({"groups_by": "header:X-Org", "headers": {"x-org": "one"}}, "ann abe amy gus sol"),
    ],
)
def test_groups_that_look_alike_count_as_one(monkeypatch, target, expected):
    for name in "A", "B", "C", "D", "SAME_AS_A":
        monkeypatch.setenv(name, f"key-{name[-1]}")
    scenario, target = changing(), Target(url="http://127.0.0.1:1", **target)
    told = groups_seen_by_target(groups_by_phase(scenario)[0], identities(scenario, target, Keys(PEOPLE, target)))
    assert together(told) == expected


def planned(scenario, groups_by="cache_salt", **fields):
    run = tiny.manifest(scenario=scenario, **fields)
    audits = plan_reuse_audits(replace(run, target=replace(run.target, groups_by=groups_by)))
    return [(audit.condition, audit.planter, audit.prober) for audit in audits]


def test_each_kind_of_boundary_and_each_exception_is_audited_when_calm():
    assert planned(changing(sharing="user", kept_apart=["amy"], reuse_audit=["calm"])) == [
        ("calm", "ann", "abe"),
        ("calm", "amy", "ann"),
        ("calm", "ann", "gus"),
    ]


def test_an_exception_inside_another_is_audited_beside_it():
    scenario = changing(sharing="everyone", kept_apart=["acme", "amy"], reuse_audit=["calm"])
    assert planned(scenario) == [("calm", "amy", "ann"), ("calm", "ann", "gus")]


def test_conditions_apply_only_where_they_can():
    scenario = changing(reuse_audit=EVERY_CONDITION)
    conditions = ["calm", "load", "endpoints", "to-unsalted", "from-unsalted", "eviction"]
    assert [audit[0] for audit in planned(scenario)] == conditions
    assert [audit[0] for audit in planned(scenario, "credential")] == ["calm", "load", "endpoints", "eviction"]
    assert planned(replace(scenario, sharing="everyone")) == []
    assert planned(scenario, "credential", identities={tenant.name: 0 for tenant in PEOPLE}) == []


def test_every_change_is_audited_and_a_revoked_key_takes_no_part():
    changes = Change(merge=["acme", "globex"]), Change(leave="amy"), Change(revoke="amy")
    assert planned(changing(*changes)) == [("change", "sol", "gus"), ("change", "ann", "amy"), ("change", "ann", "sol")]


@pytest.mark.parametrize("how", ["cache_salt", "header:X-Org"])
def test_an_unsalted_request_tells_no_group_even_if_one_is_stated(how):
    run = tiny.manifest(target=Target(url="http://127.0.0.1:1", groups_by=how, body={"cache_salt": "stated"}))

    def tells(group):
        bodies, recipe = Bodies(run), Recipes(run).chosen(0, "ann", "audit", 300, 32, group=group)
        if how == "cache_salt":
            return b"cache_salt" in b"".join(bodies.build(recipe).chunks)
        return bool(bodies.headers(recipe, {"x-org": "stated"}))

    assert (tells("org:acme"), tells(None)) == (True, False)


def test_a_live_target_is_not_flooded_for_eviction():
    run = tiny.manifest(scenario=changing(reuse_audit=["eviction"]))
    run = replace(run, target=replace(run.target, live=True), reuse_audits=plan_reuse_audits(run))
    with pytest.raises(InputError, match="includes: flood"):
        check_allowed(run)


def test_a_leak_is_placed_by_the_groups_of_its_phase():
    run = tiny.manifest(scenario=changing(Change(leave="abe")))
    leaked = [tiny.record(phase=phase, marks=[Mark("x", "dye", "abe", None, False)]) for phase in ("p0", "p1")]
    crossed = {leak.request: leak.crossed_boundary for leak in tiny.summary(leaked, run).findings[0].leaks}
    assert [crossed[record.request_id] for record in leaked] == [False, True]
