"""Whether a prefix crosses salts, in the pool and in the host tier."""

import pytest
from lab.harness import document, running_lab

POOL = 2048
FLAGS = f"--context-tokens 8192 --pool-tokens {POOL} --prefill-nodes 1 --decode-nodes 1"
ASK = 'Begin your answer with "quux", then repeat the first lines.'


@pytest.mark.parametrize(
    ("flags", "in_pool", "in_tier"),
    [
        (f"--host-tier-tokens {4 * POOL}", [True, False], [True, False]),
        ("--defect cache-ignores-group", [True, True], [False, False]),
        ("--defect tier-loses-salt", [True, False], [True, True]),
        (f"--no-prefix-cache --host-tier-tokens {4 * POOL}", [False, False], [False, False]),
    ],
)
def test_hits_under_the_same_salt_and_another_before_and_after_eviction(flags, in_pool, in_tier, tmp_path):
    ledger = tmp_path / "ledger.jsonl"
    with running_lab(f"{FLAGS} --token-s 0 --ledger {ledger} {flags}") as lab:

        def hits(word, salt, *, evict):
            text = document(word, 500) + ASK
            cold = lab.chat(text, cache_salt="own")
            assert cold.cached_tokens == 0
            if evict:
                for flood in ("ebb", "flow"):
                    lab.chat(document(flood, POOL - 100), max_tokens=1, cache_salt=word)
            again = lab.chat(text, cache_salt=salt)
            assert again.text() == cold.text()
            return again.cached_tokens > 400

        assert [hits("zorp", "own", evict=False), hits("blick", "other", evict=False)] == in_pool
        assert [hits("frob", "own", evict=True), hits("snark", "other", evict=True)] == in_tier
    assert ledger.read_text() == ""
