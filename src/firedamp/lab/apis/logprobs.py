"""Log-probabilities. The model has no distribution, so each token gets a confident one that depends on its text."""

import math
import zlib

from firedamp.lab.apis.api import Json

# More than the 20 that may be asked for, since the chosen token may be among them.
_RIVALS = (" the", " a", " of", " and", " to", " in", " is", " it", " we", " that", " at")
_RIVALS_AND_MARKS = (*_RIVALS, *".,:;-\n01234")


def ranked(token: str) -> list[tuple[str, float]]:
    """The chosen token and then its rivals, each half as likely as the last, with their log-probabilities."""
    doubt = (1 + zlib.crc32(token.encode()) % 100) / 1000
    rivals = (rival for rival in _RIVALS_AND_MARKS if rival != token)
    return [(token, math.log(1 - doubt)), *((rival, math.log(doubt / 2**at)) for at, rival in enumerate(rivals, 1))]


def entries(tokens: list[str], top: int) -> list[Json]:
    """Describes tokens as the chat and Responses APIs do."""
    return [
        _entry(*ranking[0]) | {"top_logprobs": [_entry(*each) for each in ranking[:top]]}
        for ranking in map(ranked, tokens)
    ]


def columns(tokens: list[str], top: int) -> Json:
    """Describes tokens as the completions API does. Like SGLang, it gives no offsets."""
    rankings = [ranked(token) for token in tokens]
    return {
        "tokens": tokens,
        "token_logprobs": [ranking[0][1] for ranking in rankings],
        "top_logprobs": [dict(ranking[:top]) for ranking in rankings],
        "text_offset": [-1] * len(tokens),
    }


def _entry(token: str, logprob: float) -> Json:
    return {"token": token, "logprob": logprob, "bytes": list(token.encode())}
