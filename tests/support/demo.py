"""What the demo must print, in order, with Ray and without."""

STORY = [
    "context 1,048,576 tokens, prefill pool 681,280",
    "A status-and-speed test would say PASS",
    "Firedamp says FAIL",
    r"foreign_canary: r\d+ \(\w+\) was answered with text from r\d+ \(\w+\)",
    "against a floor of",
    "It refused 12 of the 12",
    "Firedamp says PASS",
]
