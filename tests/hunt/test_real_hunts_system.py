"""Long hunts on real servers. Whatever one finds, its script must show too. docs/real-servers.md has the results."""

import pytest
from support.hunts import findings, hunt, script
from support.labs import lab
from support.litellm import litellm_proxy
from support.llama import llama_server
from support.router import sglang_router
from support.sglang import NEWEST, single

from sglang_demo.deployment import CONTEXT_TOKENS

pytestmark = [pytest.mark.slow, pytest.mark.real, pytest.mark.timeout(3 * 3600)]


def failures(url, folder, **flags):
    run = hunt(url, folder / "hunt", no_floor=False, max_findings=None, **flags)
    assert (run.summary["complete"], run.summary["crashed_checks"]) == (True, []), run.missing
    assert run.summary["hunt"]["episodes"] > 20
    scripts = [name for found in findings(run) for name in found["files"] if name.endswith(".py")]
    assert [script(run.folder / name, url, timeout_s=3600).returncode for name in scripts] == [1] * len(scripts)
    return {kind for kind, severity in run.findings if severity == "fail"}


def test_an_hours_hunt_on_llama(tmp_path, keys):
    with llama_server(slots=4, keys=keys.values()) as server:
        assert failures(server.url, tmp_path, duration="1h", api_key_env=list(keys)) == set()


def test_an_hours_hunt_on_sglang(tmp_path):
    with single(tmp_path / "nodes", NEWEST, 2 * CONTEXT_TOKENS) as started:
        assert failures(started.url, tmp_path, duration="1h") == set()


def test_half_an_hours_hunt_through_litellm_and_sglang_router(tmp_path, keys):
    with (
        lab(tmp_path, "--context-tokens=65536") as engine,
        sglang_router(engine, tmp_path) as (router, _),
        litellm_proxy(tmp_path, {"lab": [(router, "lab")]}, keys=list(keys.values())) as url,
    ):
        flags = {"api_key_env": list(keys), "context_tokens": 65536, "pool_tokens": 42_560}
        assert failures(url, tmp_path, duration="30m", **flags) == set()
