"""Speculative decoding by prompt lookup: a step checks several guessed tokens for little more than the cost of one."""

_MATCH_TOKENS = (16, 8, 4, 2)


def draft(tokens):
    """What followed the last time that the tokens ended like this. The longer the match, the longer the guess."""
    text = "".join(map(chr, tokens))
    for length in _MATCH_TOKENS:
        if (found := text.rfind(text[-length:], 0, -1)) >= 0:
            return tokens[found + length : found + 2 * length - 1]
    return []
