"""A node fault and a node back end that a plug-in adds are undone by the run, by its guardian and by `heal`."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support.labs import journal_of
from support.runs import Run, started, wait_until, write_yaml

# Its nodes are down while a file exists, whose name `restore` knows only from the amended undo.
FLAG_FILES = """
from pathlib import Path

from firedamp.plugins import NodeBackend, NodeFaultKind, new_undo, register_fault, register_node_backend

print("a plug-in may print")

@register_fault
class Unplug(NodeFaultKind):
    name = "unplug"
    past_tense = "unplugged"

@register_node_backend
class FlagFiles(NodeBackend):
    name = "flag-files"

    def reaches(self, node, kind):
        return kind == "unplug" and node.name == "victim"

    def inject(self, undo, amend):
        amend(new_undo(undo.node, undo.kind, data={"flag": f"{undo.folder}/down"}))
        Path(undo.folder, "down").touch()
        return True

    def restore(self, undo, *, run_is_over):
        if Path(undo.folder, "broken").exists():
            raise RuntimeError("sk-very-secret")
        Path(undo.data["flag"]).unlink(missing_ok=True)
"""
FREEZE = """
from signal import SIGCONT, SIGSTOP

from firedamp.plugins import OnProcess, register_fault, send_signal

@register_fault
class Freeze(OnProcess):
    name = "freeze"
    past_tense = "froze"
    ends_process = False

    def signal(self, members):
        send_signal(members, SIGSTOP)
        return True

    def release(self, members, *, run_is_over):
        send_signal(members, SIGCONT)
"""
DOWN = Path("down")


@pytest.fixture
def arguments(serve):
    def arguments(kind="unplug", lasts="100s", **how):
        Path("flag_files.py").write_text(FLAG_FILES)
        nodes = [{"name": "victim", "role": "engine"} | how, {"name": "spare", "role": "engine"}]
        write_yaml(Path("target.yaml"), url=serve(prefill_s_per_token=1e-4).url, nodes=nodes, recover_within="5s")
        write_yaml(Path("plan.yaml"), faults=[{"kind": kind, "role": "engine", "at": "20%", "for": lasts}])
        load = "--duration=2", "--concurrency=2", "--prompt-tokens=400", "--no-floor"
        write_yaml(Path("scenario.yaml"), phases=[{"name": "load", "duration": "2s", "concurrency": 2}])
        return "run", "scenario.yaml", "--target=target.yaml", "--chaos=plan.yaml", *load, "--yes", "--out=out"

    return arguments


def python(*words):
    """Runs in a process of its own, so that no other test sees the plug-ins."""
    return subprocess.run([sys.executable, *words], capture_output=True, text=True, timeout=120)


def firedamp(*words):
    return python("-m", "firedamp", *words)


def events():
    return [entry["event"] for entry in journal_of("out")] if Path("out/faults.jsonl").exists() else []


def install(monkeypatch, module):
    """Puts a package on the path whose entry point names that module."""
    (info := Path("site/acme-1.dist-info")).mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[firedamp.plugins]\nacme = {module}\n")
    Path("site/flag_files.py").write_text(FLAG_FILES)
    monkeypatch.setenv("PYTHONPATH", str(Path("site").resolve()), prepend=os.pathsep)


@contextlib.contextmanager
def killed_in_its_fault(*words):
    with started(*words, start_new_session=True) as run:
        wait_until(lambda: "injected" in events())
        yield
        os.killpg(run.pid, signal.SIGKILL)


def kill_guardian():
    wanted = str(Path("out/faults.jsonl").resolve())
    (found,) = (each for each in psutil.process_iter(["cmdline"]) if wanted in (each.info["cmdline"] or []))
    found.kill()


def test_the_run_injects_proves_and_undoes_it_and_its_folder_opens_without_the_plug_in(arguments):
    done = firedamp(*arguments(lasts="0.2s"), "--ray=off", "--plugin=flag_files.py")
    assert done.returncode == 0, done.stdout + done.stderr
    (fault,) = Run("out").summary["faults"]
    assert (fault["took_effect"], fault["detail"].startswith("unplugged victim"), DOWN.exists()) == (True, True, False)
    assert firedamp("report", "out").returncode == 0


@pytest.mark.parametrize("installed", [False, True])
def test_the_guardian_undoes_it_after_kill_9_though_the_plug_ins_file_has_gone(arguments, monkeypatch, installed):
    if installed:
        install(monkeypatch, "flag_files")
    with killed_in_its_fault(*arguments(), *([] if installed else ["--plugin=flag_files.py"])):
        assert DOWN.exists()
        Path("site/flag_files.py" if installed else "flag_files.py").unlink()
    wait_until(lambda: events()[-1] == "undone", within_s=10)
    assert not DOWN.exists()


def test_the_guardian_undoes_a_plug_ins_fault_on_a_process(arguments):
    Path("freeze.py").write_text(FREEZE)
    with psutil.Popen(["sleep", "200"]) as node:
        try:
            Path("node.pid").write_text(str(node.pid))
            process = {"pid_file": "node.pid", "start": ["true"]}
            with killed_in_its_fault(*arguments("freeze", process=process), "--plugin=freeze.py"):
                wait_until(lambda: node.status() == psutil.STATUS_STOPPED)
            wait_until(lambda: events()[-1] == "undone", within_s=10)
            assert node.status() != psutil.STATUS_STOPPED
        finally:
            node.kill()


def test_heal_keeps_an_undo_until_it_is_given_a_plug_in_that_can_do_it(arguments, monkeypatch):
    with killed_in_its_fault(*arguments(), "--plugin=flag_files.py"):
        kill_guardian()
    assert not any(b"flag_files" in path.read_bytes() for path in Path("out").rglob("*") if path.is_file())

    without = firedamp("heal", "out")
    assert (without.returncode, without.stdout, DOWN.exists()) == (1, "", True)
    assert (
        "the node back end 'flag-files' is not loaded; if a plug-in adds it, give that with --plugin" in without.stderr
    )

    Path("broken").touch()
    crashed = firedamp("heal", "--plugin=flag_files.py")
    assert crashed.returncode == 1
    assert "STILL DOWN: its back end raised RuntimeError. By hand: bring victim back up" in crashed.stderr

    Path("broken").unlink()
    install(monkeypatch, "no_such_module")
    healed = firedamp("heal", "--plugin=flag_files.py")
    assert (healed.returncode, DOWN.exists(), events()[-1]) == (0, False, "undone")
    assert "Warning: the installed plug-in acme" in healed.stderr


def test_no_fault_is_injected_that_the_guardian_could_not_undo(arguments):
    done = python("-c", f"{FLAG_FILES}\nfrom firedamp.cli.app import main\nmain()", *arguments(), "--ray=off")
    assert (done.returncode, "injecting" in events()) == (3, False)
    assert "could not undo 'flag-files', which no plug-in registers" in done.stderr
