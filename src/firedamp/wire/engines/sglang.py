"""SGLang. Its server info also holds its API keys, so only the fields named here are read."""

from firedamp.wire.engine_profile import Address, EngineProfile, Hook, Stated, register_engine
from firedamp.wire.values import as_count, as_list, as_name, dig

_RESERVED_TOKENS = 6
_ADMIN_PAGE = "/hicache/storage-backend"


def _read_info(info: object) -> Stated | None:
    # mini_lb lists its workers. A request may land on any of them, so the smallest sets the limit.
    workers = as_list(dig(info, "prefill")) or [info]
    pool = min(filter(None, map(_pool, workers)), default=None)
    context = min(filter(None, (as_count(dig(worker, "context_length")) for worker in workers)), default=None)
    truncates = any(dig(worker, "allow_auto_truncate") is True for worker in (info, *workers))
    if not (pool or context or truncates):
        return None
    is_single = dig(info, "disaggregation_mode") == "null"
    return Stated(as_name(dig(workers[0], "version")), context, pool, truncates, is_single)


def _pool(worker: object) -> int | None:
    pool = as_count(dig(worker, "max_total_num_tokens"))
    longest = as_count(dig(worker, "max_req_input_len"))
    # With context parallelism the pool is one rank's share, and a prompt may span several.
    return as_count(longest + _RESERVED_TOKENS) if pool and longest and longest > pool else pool


register_engine(
    EngineProfile(
        "sglang",
        refuser="engine",
        refusals={
            "length": r"longer than the model's context length|exceeds the maximum allowed length",
            "overload": r"the request queue is full",
            "abort": r"aborted by abortreq",
        },
        owner="sglang",
        context_field=("max_model_len",),
        info_paths=("/server_info", "/get_server_info"),
        info_within_s=20.0,  # it asks each scheduler, which answers only between batches
        read_info=_read_info,
        kv_use_gauges=r"sglang[:_]token_usage",
        request_gauges=r"sglang[:_]num_\w*(?:running|queue)_reqs",
        strain_metrics={
            "preemption": r"sglang[:_]num_retracted_(?:reqs|requests_total)",
            "eviction": r"sglang[:_]evicted_tokens_total",
            "queue": r"sglang[:_]num_\w*queue_reqs",
        },
        address=lambda rank: Address({"X-Data-Parallel-Rank": rank.removeprefix("dp-")}),
        id_header="x-override-rid",
        id_field="rid",
        choose_adapter=lambda base, adapter: {"model": f"{base}:{adapter}"},
        hooks={
            "abort-all": Hook("/abort_request", body={"abort_all": True}, key_check_path=_ADMIN_PAGE),
            "flush-cache": Hook("/flush_cache", "?timeout=5", key_check_path=_ADMIN_PAGE),
        },
    )
)
