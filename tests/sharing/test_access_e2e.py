"""Changes of access, through an operator's commands that write files which the mock reads."""

import pytest
from support.mock import refusal
from support.runs import Run, cli, started, wait_until, write_yaml

import firedamp

ACCESS = {"revoke": 'echo "$FIREDAMP_TENANT $FIREDAMP_KEY_SOURCE" > revoked', "restore": "mv revoked restored"}
PEOPLE = [{"name": "ann", "org": "acme"}, {"name": "bob's", "org": "acme"}]


@pytest.fixture
def files(tmp_path, keys, scenario):
    def files(mock, change, after=None, target=None, **access):
        phases = [{"name": "before", "requests": 8, "concurrency": 2}]
        phases += [{"name": "after", "concurrency": 2, "change": change} | (after or {"requests": 8})]
        fields = {"url": mock.url, "api_key_env": list(keys), "access": access} | (target or {})
        return write_yaml(tmp_path / "target.yaml", **fields), scenario(tenants=PEOPLE, phases=phases)

    return files


@pytest.fixture
def honest(serve, keys, tmp_path):
    def script(request):
        revoked = request.key == keys["KEY_B"] and (tmp_path / "revoked").exists()
        return refusal(401, "Invalid API key") if revoked else None

    return serve(script)


def test_a_revoked_key_is_refused_and_restored(honest, run, files, tmp_path):
    result = run(*files(honest, {"revoke": "bob's"}, **ACCESS), yes=True)
    assert (result.verdict, result.outcomes) == ("pass", {"useful"})
    assert {row["refusal"] for row in result.rows if row["credential"] == "revoked"} == {"credentials"}
    assert (tmp_path / "restored").read_text() == "bob's KEY_B\n"
    before, after = result.summary["phases"]
    assert (before["outcomes"], after["change"]) == ({"useful": 8}, "the key of bob's is revoked")
    assert min(phase["useful_throughput"]["requests_per_s"] for phase in (before, after)) > 0
    assert "after the key of bob's is revoked" in cli("report", result.folder).stdout


def test_a_key_that_still_works_is_forbidden_only_after_its_grace(serve, run, files):
    result = run(*files(serve(), {"revoke": "bob's"}, grace="1500ms", **ACCESS), yes=True)
    revoked = [row for row in result.rows if row["credential"] == "revoked"]
    assert {(row["in_grace"], row["outcome"]) for row in revoked} == {(True, "useful"), (False, "forbidden")}
    assert min(row["sent_s"] for row in revoked if not row["in_grace"]) - min(row["sent_s"] for row in revoked) > 1
    assert (result.verdict, result.findings) == ("fail", {("unauthorized_answered", "fail")})


def test_a_key_that_was_only_ever_turned_away_for_load_proves_nothing(serve, run, files, keys, tmp_path):
    def script(request):
        return (
            refusal(503, "queue is full") if request.key == keys["KEY_B"] and (tmp_path / "revoked").exists() else None
        )

    result = run(*files(serve(script), {"revoke": "bob's"}, **ACCESS), yes=True)
    assert (result.verdict, "never seen to be refused" in result.missing) == ("inconclusive", True)


def test_a_key_that_is_to_be_revoked_is_never_replaced_by_its_successor(honest, run, files, keys, tmp_path):
    for name, key in keys.items():
        (tmp_path / name).write_text(key)
    target = {"api_key_env": [], "api_key_file": list(keys), "refresh_keys_every": "1ms"}
    rotating = 'touch revoked; echo sk-successor > "$FIREDAMP_KEY_SOURCE"'
    result = run(*files(honest, {"revoke": "bob's"}, target=target, revoke=rotating), yes=True)
    assert (result.verdict, {request.key for request in honest.requests}) == ("pass", set(keys.values()))


def test_a_command_that_fails_is_not_blamed_on_the_target(honest, run, files):
    result = run(*files(honest, {"revoke": "bob's"}, revoke="exit 7"), yes=True)
    assert (result.verdict, result.findings) == ("inconclusive", set())
    assert "access.revoke command exited with 7" in result.missing


def test_an_undo_that_fails_is_left_for_heal(honest, run, files, tmp_path):
    result = run(*files(honest, {"revoke": "bob's"}, **ACCESS | {"restore": "mv revoked later/"}), yes=True)
    assert result.summary["not_undone"][0].startswith("the key of bob's")
    (tmp_path / "later").mkdir()
    assert (cli("heal", result.folder).status, (tmp_path / "revoked").exists()) == (0, False)


def test_a_killed_run_still_restores_the_key(honest, files, tmp_path):
    target, scenario = files(honest, {"revoke": "bob's"}, {"duration": 60}, **ACCESS)
    with started("run", scenario, "--target", target, "--no-floor", "--yes", "--out", "run") as child:
        wait_until((tmp_path / "revoked").exists)
        child.kill()
    wait_until((tmp_path / "restored").exists)
    assert Run(tmp_path / "run").manifest["ended_at"] is None


def test_by_credential_a_leaver_is_regrouped_and_put_back(honest, run, files, tmp_path):
    result = run(*files(honest, {"leave": "bob's"}, regroup='echo "$FIREDAMP_TENANT $FIREDAMP_GROUP" >> log'), yes=True)
    assert (tmp_path / "log").read_text() == "bob's user:bob%27s\nbob's org:acme\n"
    (audit,) = result.summary["boundary"]["audits"]
    assert (audit["planter"], audit["prober"], audit["trials"]["cross"] >= 10) == ("ann", "bob's", True)


@pytest.mark.parametrize(
    ("change", "target", "flags", "error"),
    [
        ({"revoke": "bob's"}, {"access": {}}, {"yes": True}, "needs 'access.revoke'"),
        ({"leave": "bob's"}, {}, {"yes": True}, "needs 'access.regroup'"),
        ({"revoke": "bob's"}, {"api_key_env": "KEY_A"}, {"yes": True}, "a key that no other tenant uses"),
        ({"revoke": "bob's"}, {"live": True}, {"yes": True}, "access-change"),
        ({"revoke": "bob's"}, {}, {}, "needs consent"),
    ],
)
def test_a_change_that_cant_or_may_not_be_made_is_refused_first(honest, run, files, change, target, flags, error):
    with pytest.raises(firedamp.InputError, match=error):
        run(*files(honest, change, target=target, **ACCESS), **flags)
    assert honest.requests == []
