import re

from hypothesis import given
from hypothesis import strategies as st

from firedamp.lab.tokens import Tokens

# The same rules, stated the slow way.
TOKEN = re.compile(r" ?[A-Za-z]{1,5}| ?[^\x00- ]|.", re.DOTALL)


def test_digits_letters_spaces_and_punctuation():
    assert b"|".join(Tokens(b"We saw burogunolav 7a3b.\n").each()) == b"We| saw| burog|unola|v| 7|a|3|b|.|\n"


@given(st.text("aaaaaaaZZ 1.\n@[`{\u00e9\u7684") | st.text())
def test_the_vectorised_rules_are_the_stated_ones(text):
    tokens = Tokens(text.encode())
    assert [token.decode() for token in tokens.each()] == TOKEN.findall(text)
    assert tokens.count == len(tokens.each())


def test_pages_hold_64_tokens_and_lose_nothing():
    text = b" unpronounceable 12." * 25
    pages = Tokens(text).pages()
    assert [Tokens(page).count for page in pages] == [64, 64, 22]
    assert b"".join(pages) == text
