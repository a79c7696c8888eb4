"""The demo's story, end to end: the defective lab fails, and the fixed one passes."""

import re

import pytest
from support.demo import STORY
from support.runs import Run, cli


@pytest.mark.quick
def test_the_demo_catches_the_defect_and_passes_the_fix_without_ray():
    done = cli("demo", "--out=demo", "--ray=off")
    assert done.status == 0, done.text
    assert re.search(".*".join(STORY), done.stdout, re.DOTALL), done.stdout
    assert [Run(f"demo/{name}").verdict for name in ("defective", "fixed")] == ["fail", "pass"]
    assert max(map(len, done.printed.splitlines())) <= 100, done.printed
