"""Uses an installed Firedamp as a new user would: `python installed.py CLONE`, in an empty folder."""

import json
import subprocess
import sys
from pathlib import Path

import firedamp
from firedamp.spec.loading import shipped_folder
from firedamp.spec.plan import load_plan
from firedamp.spec.scenario import load_scenario


def command(*words):
    done = subprocess.run([Path(sys.executable).with_name("firedamp"), *words], capture_output=True, text=True)
    assert done.returncode == 0, f"{words}: {done.stdout}{done.stderr}"
    return done.stdout


clone = Path(sys.argv[1])
assert clone not in Path(firedamp.__file__).parents
for folder in "scenarios", "chaos", "dashboards":
    for path in (path for path in (clone / folder).iterdir() if path.is_file()):
        assert (shipped_folder(folder) / path.name).read_bytes() == path.read_bytes(), path
for folder, load in ("scenarios", load_scenario), ("chaos", load_plan):
    assert all(load(path.stem).name for path in (clone / folder).glob("*.yaml"))
assert "Example" in command("run", "--help")
assert json.loads(command("schema", "plan"))["title"]
assert "kill prefill" in command("plan", "soak", "--chaos=game-day")
assert "Firedamp says PASS" in command("demo", "--out=demo")
assert command("report", "demo/fixed") and Path("demo/fixed/report.html").stat().st_size > 10_000
command("locust", "smoke", "--headless", "--run-time=5s", "--no-floor", "--ray=off", "--context-tokens=16k")
print("It works.")
