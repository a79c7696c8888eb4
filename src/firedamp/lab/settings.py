"""What a lab is made of, and the files through which its processes agree on that."""

import difflib
import enum
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self
from urllib.parse import urlsplit

import msgspec

from firedamp.lab.addresses import HOST, is_node_address, url_of

MODEL_NAME = "lab"
PAGE_TOKENS = 64

_INCIDENT_POOL_SHARE = 681_280 / 1_048_576
_DECODE_POOL_SHARE = 1.125
_HOST_TIER_SHARE = 1 / 32
_LARGE_HOST_TIER_SHARE = 4
_FEWEST_TOKENS = 2 * PAGE_TOKENS
_MOST_TOKENS = 1 << 28

Role = Literal["prefill", "decode", "router"]


class LabError(Exception):
    """The lab cannot start as asked. The message says why."""


class LabStartError(Exception):
    """The lab did not come up, though its settings are sound."""


class Defect(enum.StrEnum):
    STALE_PAGES = "stale-pages"
    STALE_PAGES_UNSTREAMED = "stale-pages-unstreamed"
    LOST_REFUSAL = "lost-refusal"
    HANDOFF_DEATH = "handoff-death"
    EXPIRED_LEASE = "expired-lease"
    LATE_WRITE = "late-write"
    WRONG_RELOAD = "wrong-reload"
    BATCH_MIXUP = "batch-mixup"
    SILENT_TRUNCATION = "silent-truncation"
    INVENTED_STOP = "invented-stop"
    POOL_EDGE_WEDGE = "pool-edge-wedge"
    ABORT_LEAK = "abort-leak"
    AUTH_FAIL_OPEN = "auth-fail-open"
    CACHE_IGNORES_GROUP = "cache-ignores-group"
    TIER_LOSES_SALT = "tier-loses-salt"
    REVOKED_KEY_WORKS = "revoked-key-works"
    WRONG_CACHED_PAGE = "wrong-cached-page"
    DECODE_DECAY = "decode-decay"
    CHUNK_BOUNDARY = "chunk-boundary"
    RELAY_SCRAMBLE = "relay-scramble"
    DROPPED_HISTORY = "dropped-history"
    BATCH_CORRUPTION = "batch-corruption"
    CUT_TOOL_ARGUMENTS = "cut-tool-arguments"
    WRONG_DECODED_PAGE = "wrong-decoded-page"
    SHARED_RESPONSE_CACHE = "shared-response-cache"
    SEMANTIC_CACHE = "semantic-cache"
    OWNERLESS_STORE = "ownerless-store"
    CACHE_IGNORES_ADAPTER = "cache-ignores-adapter"
    SALT_EQUALS_ADAPTER = "salt-equals-adapter"
    ADAPTER_MIXUP = "adapter-mixup"
    IMAGE_NOT_IN_KEY = "image-not-in-key"
    SHARED_IMAGE_ID = "shared-image-id"
    IMAGE_LEFT_BEHIND = "image-left-behind"
    SHARED_REQUEST_ID = "shared-request-id"
    ONE_PAGE_PREFIX = "one-page-prefix"
    UNWRITTEN_CACHED_PAGES = "unwritten-cached-pages"
    BLOCKING_GRAMMAR = "blocking-grammar"
    WRONG_STATUS = "wrong-status"
    RESTART_CRASHES_DECODE = "restart-crashes-decode"
    CANCEL_DURING_EVICTION = "cancel-during-eviction"
    FORKED_PAGE = "forked-page"
    RETRY_MEETS_ABORT = "retry-meets-abort"
    SHIFTED_OFFSET = "shifted-offset"
    CROSSED_BUFFERS = "crossed-buffers"
    BORROWED_PARSER = "borrowed-parser"
    ORPHANED_CHOICE = "orphaned-choice"
    MERGED_PREFILLS = "merged-prefills"
    OUTGROWN_MASK = "outgrown-mask"

    @classmethod
    def named(cls, name: str) -> "Defect":
        try:
            return cls(name)
        except ValueError:
            (nearest,) = difflib.get_close_matches(name, [defect.value for defect in cls], n=1, cutoff=0)
            raise LabError(f"unknown defect {name!r}; did you mean {nearest!r}?") from None


# The defects that need a coincidence, which no scenario is written to bring about.
RACES = frozenset(
    {
        Defect.CANCEL_DURING_EVICTION,
        Defect.FORKED_PAGE,
        Defect.RETRY_MEETS_ABORT,
        Defect.SHIFTED_OFFSET,
        Defect.CROSSED_BUFFERS,
        Defect.BORROWED_PARSER,
        Defect.ORPHANED_CHOICE,
        Defect.MERGED_PREFILLS,
        Defect.OUTGROWN_MASK,
    }
)


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """The lab's flags. docs/lab.md explains each."""

    port: int
    defects: Sequence[str]
    context_tokens: int
    pool_tokens: Sequence[int]
    decode_pool_tokens: int | None
    host_tier_tokens: int | None
    prefix_cache: bool
    prefill_nodes: int
    decode_nodes: int
    prefill_tokens_per_s: float
    token_s: float
    max_queued: int
    reasoning_tokens: int
    miss_rate: float
    slip_rate: float
    chatty: bool
    corruption_rate: float
    start_delay_s: float
    keys: int
    hide_pool: bool
    wipe_pages: bool
    refuse_in_stream: bool
    seed: int
    ledger: str | None
    adapters: int = 0
    vision: bool = False
    response_cache: bool = False
    store_responses: bool = False
    defective_node: str | None = None
    role: Role | None = None
    host: str = HOST
    router_url: str | None = None

    def __post_init__(self) -> None:
        for name in self.defects:
            Defect.named(name)
        _require("--port", self.port, 0, 65_535)
        _require("--context-tokens", self.context_tokens, _FEWEST_TOKENS, _MOST_TOKENS)
        for pool_tokens in self.pool_tokens:
            _require("--pool-tokens", pool_tokens, _FEWEST_TOKENS, _MOST_TOKENS)
        if self.decode_pool_tokens is not None:
            _require("--decode-pool-tokens", self.decode_pool_tokens, _FEWEST_TOKENS, _MOST_TOKENS)
        if self.host_tier_tokens is not None:
            _require("--host-tier-tokens", self.host_tier_tokens, 0, _MOST_TOKENS)
        _require("--prefill-nodes", self.prefill_nodes, 1, 32)
        _require("--decode-nodes", self.decode_nodes, 1, 32)
        _require("--prefill-tokens-per-s", self.prefill_tokens_per_s, 1)
        _require("--token-s", self.token_s, 0, 60)
        _require("--max-queued", self.max_queued, 0)
        _require("--reasoning-tokens", self.reasoning_tokens, 0)
        _require("--miss-rate", self.miss_rate, 0, 1)
        _require("--slip-rate", self.slip_rate, 0, 1)
        _require("--corruption-rate", self.corruption_rate, 0, 1)
        _require("--start-delay", self.start_delay_s, 0)
        _require("--keys", self.keys, 0, 1000)
        _require("--adapters", self.adapters, 0, 1000)
        counts = {"prefill": self.prefill_nodes, "decode": self.decode_nodes}
        if self.defective_node not in (None, *(f"{role}-{at}" for role in counts for at in range(counts[role]))):
            raise LabError(f"--defective-node must name a node, such as prefill-0, not {self.defective_node!r}")
        if self.role is not None:
            self._check_standalone()
        if len(self.pool_tokens) not in (0, 1, self.prefill_nodes):
            raise LabError(
                f"--pool-tokens was given {len(self.pool_tokens)} times for {self.prefill_nodes} prefill nodes; "
                "give it once, or once for each"
            )

    def _check_standalone(self) -> None:
        if not is_node_address(self.host):
            raise LabError(f"--host must be the IP address by which others reach this node, not {self.host!r}")
        if self.role == "router":
            if self.router_url is not None:
                raise LabError("--router does not go with --role router: it tells an engine where to register")
        elif self.router_url is None:
            raise LabError(f"--role {self.role} needs --router URL, to register there")
        elif not _is_origin(self.router_url):
            raise LabError(f"--router must be a URL such as http://10.0.0.1:8000, not {self.router_url!r}")
        if len(self.pool_tokens) > 1:
            raise LabError(f"--pool-tokens was given {len(self.pool_tokens)} times, but --role runs one node")
        if self.keys:
            raise LabError("--keys does not go with --role: keys live in a state folder, which such nodes don't share")
        for defect in (Defect.AUTH_FAIL_OPEN, Defect.REVOKED_KEY_WORKS):
            if self.has(defect):
                raise LabError(f"--defect {defect} needs --keys, which does not go with --role")

    def has(self, defect: Defect) -> bool:
        return defect in self.defects

    def on(self, node: str) -> Self:
        """The settings of one node, which may be spared the defects."""
        if self.defective_node in (None, node):
            return self
        return msgspec.structs.replace(self, defects=[], adapters=len(self.adapter_names))

    @property
    def adapter_names(self) -> list[str]:
        defects = Defect.CACHE_IGNORES_ADAPTER, Defect.SALT_EQUALS_ADAPTER, Defect.ADAPTER_MIXUP
        return [f"lora-{at}" for at in range(self.adapters or 2 * any(map(self.has, defects)))]

    def pool_pages(self, role: Role, index: int) -> int:
        if role == "router":
            return 0
        if role == "decode":
            return (self.decode_pool_tokens or round(self.context_tokens * _DECODE_POOL_SHARE)) // PAGE_TOKENS
        if self.pool_tokens:
            return self.pool_tokens[index % len(self.pool_tokens)] // PAGE_TOKENS
        return round(self.context_tokens * _INCIDENT_POOL_SHARE / PAGE_TOKENS)

    def host_tier_pages(self, pool_pages: int) -> int:
        if self.host_tier_tokens is not None:
            return self.host_tier_tokens // PAGE_TOKENS
        # A small tier would lose a prefix almost as soon as the pool does, and the defect would hardly show.
        share = _LARGE_HOST_TIER_SHARE if self.has(Defect.TIER_LOSES_SALT) else _HOST_TIER_SHARE
        return max(int(pool_pages * share), 1)


def _require(flag: str, value: float, least: int, most: float = math.inf) -> None:
    if not (math.isfinite(value) and least <= value <= most):
        bounds = f"at least {least:,}" if most == math.inf else f"between {least:,} and {most:,}"
        raise LabError(f"{flag} must be {bounds}, not {value:,}")


def _is_origin(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_address = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return has_address and url.rstrip("/") == f"http://{parts.netloc}"


class Node(msgspec.Struct, frozen=True):
    name: str
    role: Role
    port: int
    pool_pages: int
    host: str = HOST

    @property
    def url(self) -> str:
        return url_of(self.host, self.port)


class Setup(msgspec.Struct, frozen=True, kw_only=True):
    """What a node knows when it starts. One that runs on its own knows of no other, and of no keys."""

    settings: Settings
    nodes: list[Node]

    @property
    def key_files(self) -> list[Path]:
        return []


class Layout(Setup, frozen=True, kw_only=True):
    """A running lab. Nodes read it from the state folder, so their command lines hold no secret and no pool size."""

    folder: str
    temporary: bool
    supervisor_pid: int

    @classmethod
    def load(cls, folder: Path) -> Self:
        return msgspec.json.decode((folder / "lab.json").read_bytes(), type=cls)

    def save(self) -> None:
        write_private(Path(self.folder, "lab.json"), msgspec.json.encode(self).decode())

    @property
    def router(self) -> Node:
        return next(node for node in self.nodes if node.role == "router")

    @property
    def key_files(self) -> list[Path]:
        return [Path(self.folder, f"key-{index}") for index in range(self.settings.keys)]

    def pid_file(self, node: Node) -> Path:
        return Path(self.folder, f"{node.name}.pid")

    def start_command(self, node: Node) -> list[str]:
        return [sys.executable, "-m", "firedamp.lab.node", self.folder, node.name]


def write_private(path: Path, text: str) -> None:
    """Write a file that only its owner can read, and that no reader sees half written."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    draft.unlink(missing_ok=True)
    draft.touch(mode=0o600)
    draft.write_text(text)
    draft.replace(path)
