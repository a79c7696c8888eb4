"""What a node does."""

from typing import Literal

Role = Literal["prefill", "decode", "router", "engine"]  # an engine does both prefill and decode
