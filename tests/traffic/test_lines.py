"""Every line of a prompt is unique, can be recomputed, and can be traced; and tasks are aimed where faults live."""

import json
from collections import Counter

import pytest
from msgspec.structs import replace
from support import tiny

from firedamp.drive.bodies import Bodies
from firedamp.spec.workloads import Conversations, Prefixes
from firedamp.traffic import follow_ups
from firedamp.traffic.lines import ADDRESS, Document, line_of, source_of
from firedamp.traffic.prompt_model import LazyChunk
from firedamp.traffic.recipes import Recipes
from firedamp.traffic.tasks import asked_lines

PARTS = {
    "public_prefixes": Prefixes("1000"),
    "shared_documents": Prefixes("1000"),
    "conversations": Conversations(turns=[3]),
}


def run(task="lines", **fields):
    return tiny.manifest(
        scenario=tiny.scenario(**{"prompt_tokens": "4k", "output_tokens": "128"} | fields), tasks={1: task}
    )


def third_turn(manifest, index=0):
    recipes, serials = Recipes(manifest), iter(range(2 * index, 2 * index + 2))
    recipe = recipes.workload(0, index)
    for _ in range(2):
        recipe = follow_ups.next_turn(recipes, 0, recipe, serials.__next__).recipe
    return recipe


def text_and_documents(manifest, recipe):
    bodies = Bodies(manifest)
    body = bodies.build(recipe)
    sent = b"".join(body.chunks)
    assert len(sent) == body.size
    text = "\n".join(message["content"] for message in json.loads(sent)["messages"])
    return text, bodies.prompts.documents(recipe, bodies.canaries.planted(recipe)["code"])


def addressed(text):
    return [line for line in text.splitlines() if ADDRESS.fullmatch(line.partition(": ")[0])]


@pytest.mark.parametrize("tokens", ["4k", "200k"])  # the second takes more than one chunk
def test_each_line_is_unique_and_is_recomputed_from_the_recipe(tokens):
    manifest = run(prompt_tokens=tokens, **PARTS)
    manifest = replace(manifest, target=replace(manifest.target, context_tokens=None, pool_tokens=None))
    recipe = third_turn(manifest)
    text, documents = text_and_documents(manifest, recipe)
    assert [part.kind for part in recipe.parts] == ["public", "shared", "turn", "turn"]
    assert all(document.lines for document in documents)
    lines = addressed(text)
    assert lines == [str(line_of(documents, at)) for at in range(sum(each.lines for each in documents))]
    assert len({line[:8] for line in lines}) == len(lines)


def test_two_prompts_of_one_tenant_share_no_line():
    manifest = run(tenants=tiny.TENANTS[:1])
    one, other = (addressed(text_and_documents(manifest, Recipes(manifest).workload(0, at))[0]) for at in (0, 1))
    assert len(one) > 100
    assert not {line[:8] for line in one} & {line[:8] for line in other}


def test_a_turn_keeps_its_lines_in_later_turns():
    manifest = run(conversations=Conversations(turns=[3]))
    first = addressed(text_and_documents(manifest, Recipes(manifest).workload(0, 0))[0])
    assert addressed(text_and_documents(manifest, third_turn(manifest))[0])[: len(first)] == first


def test_an_address_is_traced_to_its_document_and_line():
    documents = [Document(f"public {at}", (), 5000) for at in range(20)]
    assert source_of(documents[7].line(12_345).address, documents) == (documents[7], 12_345)
    assert source_of(Document("another", (), 1).line(0).address, documents) is None


def test_a_long_prompt_is_not_made_until_it_is_sent():
    manifest = run(prompt_tokens="50k")
    bodies, recipe = Bodies(manifest), Recipes(manifest).workload(0, 0)
    chunks = bodies.prompts.build(recipe, bodies.canaries.planted(recipe)).messages[0].parts[0].chunks
    assert sum(len(chunk) for chunk in chunks if not isinstance(chunk, LazyChunk)) < 1000


@pytest.mark.parametrize("task", ["lines", "copy"])
def test_the_question_names_lines_that_follow_one_another_and_fill_the_output(task):
    manifest = run(task, needle_share=0.5)
    for recipe in (Recipes(manifest).workload(0, at) for at in range(30)):
        text, documents = text_and_documents(manifest, recipe)
        assert ADDRESS.findall(text.rpartition(", then ")[2])[-2:] == [
            line_of(documents, at).address for at in recipe.lines[-2:]
        ]
        ranged = range(recipe.lines[-2], recipe.lines[-1] + 1)
        assert "\n".join(str(line_of(documents, at)) for at in ranged) in text
        assert len(asked_lines(recipe)) == len(set(asked_lines(recipe))) >= 2


def test_tasks_are_aimed_at_every_part_and_depth_and_across_chunks():
    manifest = run("copy", **PARTS)
    places = Counter(third_turn(manifest, at).asked_in for at in range(150))
    assert places.keys() == {"own", "public", "shared", "first_turn", "turn"}
    manifest = run("copy", prompt_tokens="40k", needle_share=0.0)
    starts = [Recipes(manifest).workload(0, at).asked_at for at in range(200)]
    assert {start * 5 // 40_960 for start in starts} == set(range(5))
    assert sum(4096 - start % 4096 <= 64 for start in starts) >= 15  # 3 by chance


@pytest.mark.parametrize(
    ("task", "fields", "asked"),
    [
        ("lines", {}, {"lines", "copy"}),
        ("lines", {"output_tokens": "64"}, {"copy"}),
        ("lines", {"output_tokens": "32"}, {"echo"}),
        ("lines", {"prompt_tokens": "70k"}, {"echo"}),  # over the limit, where the needle is what counts
        ("repeat", {}, {"repeat", "echo"}),
        ("echo", {}, {"echo"}),
    ],
)
def test_a_request_gets_the_hardest_task_that_fits(task, fields, asked):
    recipes = Recipes(run(task, **fields))
    assert {recipes.workload(0, at).ask for at in range(40)} == asked


def test_a_later_turn_is_never_asked_to_repeat_the_text_above():
    manifest = run("repeat", conversations=Conversations(turns=[3]))
    assert {third_turn(manifest, at).ask for at in range(20)} == {"echo"}


def test_a_task_leaves_the_length_as_it_was_asked_for():
    for tokens in range(256, 700, 7):
        recipes = Recipes(run(prompt_tokens=str(tokens)))
        for recipe in (recipes.workload(0, at) for at in range(4)):
            assert abs(recipes.priced(recipe).prompt_tokens - tokens) <= 1
