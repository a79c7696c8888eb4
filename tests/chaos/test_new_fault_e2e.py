"""A kind of fault that Firedamp doesn't ship, added as a plug-in adds it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support.runs import Run, cli, write_yaml

from firedamp.spec.errors import InputError
from firedamp.spec.plan import load_plan
from firedamp.spec.schemas import schema
from firedamp.spec.target import load_target

# It runs in a process of its own, so that no other test sees the new kind.
WITH_NEW_FAULT = """
from firedamp.chaos.fault import TrafficFault, register_fault
from firedamp.chaos.sender import Proof
from firedamp.cli.app import main

@register_fault
class Stampede(TrafficFault):
    name = "stampede"

    def describe(self, fault, manifest):
        return f"of {fault.burst} short prompts at once"

    async def inject(self, sender):
        burst = sender.context.fault.burst
        records = await sender.settle([sender.launch(sender.recipe(200)) for _ in range(burst)])
        sent = sum(record.sent_at is not None for record in records)
        return Proof(sent == burst, f"sent {sent} at once")

main()
"""


def with_new_fault(*words):
    done = subprocess.run([sys.executable, "-c", WITH_NEW_FAULT, *words], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_new_fault_is_planned_run_and_proven_and_its_run_opens_without_it(serve):
    write_yaml(Path("target.yaml"), url=serve().url, live=True, allow=["stampede"])
    write_yaml(Path("plan.yaml"), faults=[{"kind": "stampede", "at": "40%", "for": "0.1s", "burst": 5}])
    load = "--duration=2", "--concurrency=2", "--prompt-tokens=400", "--no-floor"
    flags = "--target=target.yaml", "--chaos=plan.yaml", *load
    planned = with_new_fault("plan", *flags)
    assert "stampede of 5 short prompts at once" in planned
    assert "This run includes stampede" in planned
    assert "stampede" in json.loads(with_new_fault("schema", "plan"))["$defs"]["Fault"]["properties"]["kind"]["enum"]

    with_new_fault("run", *flags, "--ray", "off", "--yes", "--out", "run")
    assert cli("report", "run").status == 0
    (fault,) = Run("run").summary["faults"]
    assert (fault["fault"], fault["took_effect"], fault["detail"]) == ("stampede-1", True, "sent 5 at once")
    assert sum(row["role"] == "fault" for row in Run("run").rows) == 5


def test_an_unknown_kind_is_refused_with_a_suggestion():
    with pytest.raises(InputError, match=r"faults\.0\.kind: 'kil' is not known; did you mean 'kill'"):
        load_plan(str(write_yaml(Path("plan.yaml"), faults=[{"kind": "kil", "role": "engine"}])))
    with pytest.raises(InputError, match=r"allow\.0: 'drian' is not known; did you mean 'drain'"):
        load_target(write_yaml(Path("target.yaml"), url="http://127.0.0.1:1", allow=["drian"]))
    assert {"flood", "kill"} < set(schema("target")["$defs"]["Target"]["properties"]["allow"]["anyOf"][1]["enum"])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"kind": "kill"}, "kill needs a 'role'"),
        ({"kind": "saturate-kv", "role": "engine"}, "choose nodes, which saturate-kv does not"),
        ({"kind": "pause", "role": "engine", "selector": "a=b"}, "'selector' belongs to drain and kill"),
        ({"kind": "kill", "role": "engine", "selector": "a=b", "count": 2}, "so it has no 'count'"),
        ({"kind": "drain", "role": "engine", "process": "sglang"}, "'process' belongs to kill"),
        ({"kind": "abort-all", "rejections": ["pool"]}, "'rejections' belongs to force-rejections"),
    ],
)
def test_each_kind_refuses_keys_that_are_not_its_own(fault, message):
    with pytest.raises(InputError, match=message):
        load_plan(str(write_yaml(Path("plan.yaml"), faults=[fault])))
