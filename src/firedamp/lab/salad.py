"""Token salad: what a model writes when its state is corrupt."""

import random

_PIECES = (
    "ation ment ing ly ness ous ible ered ist ize ance ck th wick ral umber ens orth ive lam sof prev ptr idx ctx "
    "Impl Config Handler getElement onClick _id ERR the of and to de la und que 0 1 7 00 42 2019"
)
_SYMBOLS = '! !! # ## )] }); _{ ={" </ /> :: -> => \\ $ @ % ^ ~ | ** ... ,, ( [ ; \ufffd \u2026 \u00bb'
# Cyrillic, Greek, Arabic, Thai, Hiragana, Chinese, Hangul and emoji.
_SCRIPTS = [
    range(0x430, 0x450),
    range(0x3B1, 0x3CA),
    range(0x627, 0x63B),
    range(0xE01, 0xE2F),
    range(0x3041, 0x3094),
    range(0x4E00, 0x9FA6),
    range(0xAC00, 0xD7A4),
    range(0x1F600, 0x1F640),
]


def token(rng: random.Random) -> bytes:
    """Draws a piece of a word, a symbol, or a few characters of some script."""
    kind = rng.random()
    if kind < 0.5:
        piece = rng.choice(_PIECES.split())
    elif kind < 0.7:
        piece = rng.choice(_SYMBOLS.split())
    else:
        piece = "".join(map(chr, rng.choices(rng.choice(_SCRIPTS), k=rng.randint(1, 3))))
    return (rng.choices(["", " ", "\n"], [10, 9, 1])[0] + piece).encode()
