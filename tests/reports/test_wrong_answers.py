"""What is stored and shown of answers that went wrong."""

import asyncio

import pytest
from msgspec.structs import replace
from support import tiny
from support.reports import AWKWARD, SPELT, Page, stored, text

import firedamp
from firedamp.drive.bodies import Bodies
from firedamp.drive.budget import Budget
from firedamp.drive.collector import Collector
from firedamp.drive.protocols import Checkpoint
from firedamp.record.folder import RunFolder
from firedamp.record.rows import Part, to_table
from firedamp.report.html.wrong_answers import MASK
from firedamp.report.terminal.result import show
from firedamp.traffic.tasks import line_tokens

SETTINGS = {"tasks": {600: "lines", 2000: "lines", 16_000: "copy"}, "repeats_codes": True, "floor": "off"}
RUN = tiny.manifest(**SETTINGS)
BODIES = Bodies(RUN)


def asked(**fields):
    task = {"ask": "copy", "blocks": 10, "lines": [5, 8], "asked_in": "own", "asked_at": 200, "phase": "load"}
    return tiny.record(**task | {"verified_tokens": 60, "server_output_tokens": 64} | fields)


def line(record, index, document=-1):
    return str(BODIES.prompts.documents(record, BODIES.canaries.planted(record)["code"])[document].line(index))


def wrong(record, rest, damage="wrong_line", letters=0):
    """Its first line is right, and so are some characters of its second."""
    right = f"Ticket {BODIES.canaries.planted(record)['ticket']}\n{line(record, 5)}\n{line(record, 6)[:letters]}"
    tokens = round((1.5 + letters / 50) * line_tokens(RUN.costs, record))
    at = len(right.rstrip(".\n "))
    return replace(record, answer=right + rest, damage=damage, wrong_at=at, verified_tokens=tokens)


def page_of(path, records, **options):
    firedamp.rejudge(stored(path, records, **SETTINGS), **options)
    return Page(path)


def marked(page, record):
    return [text(mark) for mark in page.part(f"wrong-{record.request_id}").iter("mark")]


def test_every_result_gives_verified_tokens_the_tasks_and_how_many_were_right(tmp_path, capsys):
    summary = firedamp.rejudge(stored(tmp_path, [asked(), asked(ask="lines"), wrong(asked(), "x")], **SETTINGS))
    show(summary, tmp_path)
    printed, page = capsys.readouterr().out, Page(tmp_path)
    assert max(len(row) for row in printed.splitlines() if str(tmp_path) not in row) <= 100
    for shown in " ".join(printed.split()), page.text(), (tmp_path / "summary.md").read_text().replace("`", ""):
        assert "64 output tokens/s (60 output verified)" in shown
        assert "2 of 3 right; asked to copy scattered lines or a range up to 2,000 tokens, and to copy a" in shown
    assert "60/s verified output tokens" in page.text("outcome-counts")


def test_a_task_that_no_output_had_room_for_is_not_named(tmp_path):
    assert page_of(tmp_path, [asked()]).text("tasks") == "1 of 1 right; asked to copy a range of lines at every length"


def test_the_map_counts_right_answers_by_length_and_depth(tmp_path):
    deep = [asked(asked_at=9000), wrong(asked(asked_at=9000), "x")]
    rows = page_of(tmp_path, [asked(prompt_tokens=500), *deep, asked(ask="lines")]).rows("accuracy")
    assert rows[0][1:] == ["0-20%", "20-40%", "40-60%", "60-80%", "80-100%", "several"]
    assert rows[1:] == [["up to 1k", "", "", "1/1", "", "", ""], ["4k to 16k", "", "", "", "", "1/2", "1/1"]]


def test_the_first_difference_is_marked_within_a_line(tmp_path):
    record = asked()
    record = wrong(record, line(record, 6)[17:], "lost_piece", letters=15)
    expected, received = marked(page_of(tmp_path, [record]), record)
    assert expected.startswith(f"{line(record, 6)[15:]}{line(record, 7)}")
    assert received.endswith(line(record, 6)[-20:])


def test_a_line_is_traced_to_its_own_prompt_or_to_another_only_if_its_text_follows(tmp_path):
    other, own = asked(tenant="bob", parts=[Part("public", 7, None, 3)]), asked()
    records = [
        wrong(own, line(own, 21)),
        wrong(asked(), line(other, 9, document=0)),
        wrong(asked(), line(other, 30)),
        wrong(asked(), f"{line(other, 30)[:8]}: Something else entirely."),
    ]
    page = page_of(tmp_path, [other, *records])
    shown = [page.text(f"wrong-{record.request_id}") for record in records]
    assert f"line 22 of the text of {own.request_id} (ann), in its own prompt" in shown[0]
    assert "line 10 of public prefix 7, which its prompt did not hold" in shown[1]
    assert f"line 31 of the text of {other.request_id} (bob), which its prompt did not hold" in shown[2]
    assert "Came from" not in shown[3]
    expected, received = marked(page, records[0])
    assert (expected.startswith(line(own, 6)), received) == (True, line(own, 21))


@pytest.mark.parametrize("with_answers", [False, True])
def test_a_strangers_words_show_only_where_answers_are_asked_for_and_then_as_text(tmp_path, with_answers):
    theirs = wrong(asked(), "4k7w2m9x: Our dog ate Zelda's 密码, pin 9931.", "invented_line")
    awkward = wrong(asked(), AWKWARD, "garbage")
    page = page_of(tmp_path, [theirs, awkward], with_answers=with_answers)
    received = marked(page, theirs)[1]
    assert set(received) <= set(f"{MASK} .,:") if not with_answers else "Zelda's 密码" in received
    assert ("Zelda" in page.source, SPELT in page.text(), page.part("planted")) == (with_answers, with_answers, None)
    assert page.text(f"wrong-{theirs.request_id}").count(line(theirs, 5)) == 2
    assert "Ticket" in page.text(f"wrong-{theirs.request_id}")


def collected(path, *stretches, **fields):
    run = replace(RUN, **fields)

    async def collect(records):
        collector = Collector(path, run, Budget(None))
        await collector.start()
        await collector.progress(up_to_date=True)
        await collector.mark_all_lost()
        await collector.accept(to_table(records), Checkpoint(0, batch=1))
        await collector.close()

    RunFolder(path).create(run)
    for records in stretches:
        RunFolder(path).reopen(run)
        asyncio.run(collect(records))
    return {row["request_id"]: row for rows in RunFolder(path).rows() for row in rows.to_pylist() if row["answer"]}


def test_every_example_keeps_the_text_around_where_it_went_wrong_and_few_others_do(tmp_path):
    def many(damage, **fields):
        return [asked(answer=f"{'é' * 5000}X{'b' * 5000}", wrong_at=5000, damage=damage, **fields) for _ in range(60)]

    kept = collected(tmp_path, many("loop", role="probe") + many("loop"), many("loop") + many("garbage")[:10])
    examples = firedamp.rejudge(tmp_path).known_answers.examples
    assert (len(examples), set(examples) <= kept.keys(), len(kept)) == (20, True, 50)
    assert {(len(row["answer"]), row["answer"][row["wrong_at"]]) for row in kept.values()} == {(2000, "X")}


def test_where_no_text_is_wanted_none_is_kept_and_the_page_says_so(tmp_path):
    record = wrong(asked(), "x")
    assert not collected(tmp_path, [record], keep_answers="none")
    firedamp.rejudge(tmp_path)
    assert "No text was kept" in Page(tmp_path).text(f"wrong-{record.request_id}")
    assert marked(Page(tmp_path), record)[0].startswith(line(record, 6))
