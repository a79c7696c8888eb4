"""How `firedamp locust` starts Locust. The number of users and the run time are a scenario's overrides."""

from msgspec import Struct


class LocustOptions(Struct, frozen=True, kw_only=True):
    headless: bool = False
    spawn_rate: float | None = None  # users a second; with none, all start at once
    web_host: str = "127.0.0.1"
    web_port: int = 8089
