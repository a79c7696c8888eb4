"""vLLM. It offers its hooks in development mode only."""

from collections.abc import Sequence

from prometheus_client.samples import Sample

from firedamp.wire.engine_profile import EngineProfile, Hook, Stated, register_engine
from firedamp.wire.values import as_count


def _read_limits(gauges: Sequence[Sample], model: str) -> Stated:
    return Stated(pool_tokens=min(filter(None, map(_pool, gauges)), default=None))


def _pool(config: Sample) -> int | None:
    def label(name: str) -> int:
        text = config.labels.get(name, "")
        return int(text) if text.isdecimal() and len(text) < 12 else 0

    # Older releases state only the blocks, whose product is rough for a hybrid model.
    return as_count(label("kv_cache_size_tokens") or label("num_gpu_blocks") * label("block_size"))


register_engine(
    EngineProfile(
        "vllm",
        refuser="engine",
        refusals={
            "length": r"model's maximum context length|maximum model length",
            "server": r"engine has faulted",
        },
        owner="vllm",
        context_field=("max_model_len",),
        kv_use_gauges=r"vllm[:_](?:kv|gpu)_cache_usage_perc",
        strain_metrics={"preemption": r"vllm[:_]num_preemptions_total", "queue": r"vllm[:_]num_requests_waiting"},
        request_gauges=r"vllm[:_]num_requests_(?:running|waiting)",
        limit_gauges=r"vllm[:_]cache_config_info",
        read_limits=_read_limits,
        pool_holds_context=True,
        hooks={"abort-all": Hook("/abort_requests", body={}), "flush-cache": Hook("/reset_prefix_cache")},
    )
)
