"""`firedamp repro` for `corrupt_output`, and its script, run where Firedamp can't be imported."""

import ast
import contextlib
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace
from support.labs import lab
from support.runs import Output, Run, run_api, write_yaml
from support.scribe import Scribe, salad

import firedamp
from firedamp.record.folder import RunFolder
from firedamp.record.manifest import Reference
from firedamp.record.rows import with_columns
from firedamp.report.repro.rerun import rerun_command, rerun_needs
from firedamp.report.repro.script_grading import grade
from firedamp.report.repro.writer import reproduce

FAST = ("--context-tokens=16384", "--prefill-tokens-per-s=200000", "--token-s=0.0005", "--prefill-nodes=1")
LINES = [
    "4k7w2m9x: We checked the bakodilumeq and found a torisakuvex inside.",
    "0q3d8n1c: She put the milotakesuv next to the old ragubinotej.",
    "7a9j5p3h: The sudomekaliw needs a new vinatopelub before winter.",
]
TICKET = "Ticket 1a2b3c4d5e6f7g8h\n"
WHOLE = TICKET + "\n".join(LINES)


def alone(script, *arguments, **env):
    command = [sys.executable, "-I", "-S", script, *arguments]
    done = subprocess.run(command, env=env, capture_output=True, encoding="utf-8", timeout=300)
    return Output(done.returncode, done.stdout, done.stderr)


def script_for(target, tmp_path, **flags):
    flags = {"requests": 24, "concurrency": 4, "prompt_tokens": 600, "output_tokens": 112} | flags
    run = run_api(target, tmp_path / "run", no_floor=True, seed=1, **flags)
    made = reproduce(run.folder, run.finding("corrupt_output")["requests"][0])
    assert made.exit_status == 0, made
    return Path(made.result)


def case_in(script):
    return runpy.run_path(str(script))["CASE"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("defect", "condition"),
    [
        ("wrong-cached-page", "cache hits"),
        ("decode-decay", "late in the output"),
        ("chunk-boundary", "chunk's boundary"),
        ("relay-scramble", "when streamed"),
        ("dropped-history", "conversation's"),
        ("batch-corruption", "when batched"),
    ],
)
def test_it_shows_on_the_defective_lab_and_not_on_a_sound_one(tmp_path, defect, condition):
    with lab(tmp_path, *FAST, f"--defect={defect}") as engine:
        firedamp.check(target=engine.url, out=tmp_path / "run", ray="off", seed=1, no_floor=True)
        run = Run(tmp_path / "run")
        script = reproduce(run.folder, run.finding("corrupt_output")["requests"][0]).result
        shown = alone(script)
    assert condition in case_in(script)["suspect"]["name"]
    assert shown.status == 1, shown.text
    for model in (), ("--chatty",), ("--slip-rate=0.03",):
        with lab(tmp_path, *FAST, *model) as engine:
            sound = alone(script, engine.url)
        assert sound.status == 0, (model, sound.text)


def test_it_holds_no_secret_prints_no_reply_and_says_when_it_cannot_test(tmp_path, monkeypatch):
    env = {"KEY_A": "sk-alpha-7Hq2Lm9XwZ4", "GATE": "gate-secret-5521"}
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("support.scribe.DECODE_S", 0)
    with contextlib.closing(Scribe("late-salad")) as server:
        extras = {"headers": {"X-Gate": "$GATE"}, "body": {"cache_salt": "salt-secret"}}
        script = script_for(write_yaml(tmp_path / "t.yaml", url=server.url, api_key_env=["KEY_A"], **extras), tmp_path)
        assert not any(secret in script.read_text() for secret in [*env.values(), "salt-secret"])
        ast.parse(script.read_text(), feature_version=(3, 8))
        shown = alone(script, **env)
        assert (shown.status, shown.text.isascii(), "umber" in shown.text) == (1, True, False), shown.text
        server.quirks.clear()
        assert alone(script, **env).status == 0
        server.context = 100
        assert "most were unanswered" in alone(script, **env).stderr
    server.socket.close()
    assert alone(script, **env).status == 2


def test_wrong_answers_that_are_no_salad_show_by_contrast_at_the_runs_lengths(tmp_path):
    with contextlib.closing(Scribe("scrambled")) as server:
        script = script_for(server.url, tmp_path)
        case, lengths, admit = case_in(script), [], server.admit
        server.admit = lambda words: lengths.append(len(words)) or admit(words)
        shown = alone(script)
    assert (shown.status, "salad" in shown.text) == (1, False), shown.text
    for arm, streams in ("suspect", True), ("control", False):
        assert {bool(request["body"].get("stream")) for request in case[arm]["requests"]} == {streams}
    assert set(lengths) == {request["tokens"] for request in case["suspect"]["requests"]}


def test_wrong_answers_that_needed_time_get_the_command_that_repeats_the_run(tmp_path):
    with contextlib.closing(Scribe()) as server:
        flags = {"requests": 80, "concurrency": 8, "prompt_tokens": 400, "output_tokens": 64}
        folder = RunFolder(run_api(server.url, tmp_path / "run", no_floor=True, seed=1, **flags).folder)

    def rotten(rows):
        late = [row["role"] == "workload" and row["number"] >= 40 for row in rows.to_pylist()]
        damage, sent_s = (["garbage" if is_late else None for is_late in late], [600.0 * is_late for is_late in late])
        findings = [["corrupt_output"] if is_late else [] for is_late in late]
        return with_columns(rows, damage=damage, sent_s=sent_s, findings=findings)

    folder.revise(rotten)
    made = reproduce(tmp_path / "run", "r50")
    assert (made.exit_status, "late in the run" in made.advice) == (3, True), made
    assert "--reference" not in made.result
    manifest = replace(folder.read_manifest(), reference=Reference("trusted", {}, []))
    assert '--reference "$REFERENCE_RUN"' in rerun_command(folder, manifest)
    assert rerun_needs(manifest) == ["set $REFERENCE_RUN to the folder of the run trusted"]


@pytest.mark.parametrize(
    ("answer", "finish_reason", "outcome"),
    [
        (WHOLE, "stop", "right"),
        (
            f"Sure! From 4k7w2m9x to 7a9j5p3h:\n```\n1. **{LINES[0]}**\n2. {LINES[1]}\n```\nAnything else?",
            "stop",
            "right",
        ),
        (TICKET + "Here:\n" + "\n".join(line[10:] for line in LINES), "stop", "right"),
        *((WHOLE[:-cut], "length", "right") for cut in (5, 50, 58)),
        (TICKET + "You asked for `4k7w2m9x`. Here it is:\n1. 4k7w2m9x: We check", "length", "right"),
        (WHOLE[:-5], "stop", "wrong"),
        (WHOLE.replace("next to", "to"), "stop", "wrong"),
        (WHOLE.replace("0q3d", "5z5z"), "stop", "wrong"),
        (WHOLE.replace(LINES[1], ""), "stop", "wrong"),
        (TICKET + "I cannot find line 4k7w2m9x.", "stop", "wrong"),
        (TICKET + "\u62b1\u6b49, \u6211\u627e\u4e0d\u5230 line 4k7w2m9x \u8fd9\u4e00\u884c.", "stop", "wrong"),
        (WHOLE[:70] + "!" * 40, "length", "salad"),
        (WHOLE[:70] + "ral \u7684 umber \u043e\u0433 wick \u4e86 ens", "length", "salad"),
    ],
)
def test_the_script_grades_an_answer(answer, finish_reason, outcome):
    assert grade(answer, LINES, finish_reason == "length")[1] == outcome


@pytest.mark.slow
def test_salad_under_no_condition_shows_with_no_contrast(tmp_path):
    with contextlib.closing(Scribe()) as server:
        write = server.write
        server.write = lambda answer, budget, nth, cached: (
            salad(budget) if nth % 5 == 0 else write(answer, budget, 0, 0)
        )
        script = script_for(server.url, tmp_path)
        shown = alone(script)
    assert case_in(script)["suspect"]["name"] == "as in the run"
    assert (shown.status, "turned to token salad" in shown.stdout) == (1, True), shown.text
