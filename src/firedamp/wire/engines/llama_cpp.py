"""llama.cpp's server. The context that it states is one slot's."""

from firedamp.wire.engine_profile import BASE_MODEL, EngineProfile, Stated, register_engine
from firedamp.wire.values import as_count, as_list, as_name, dig


def _read_info(props: object) -> Stated | None:
    context = as_count(dig(props, "default_generation_settings", "n_ctx"))
    return Stated(as_name(dig(props, "build_info")), context) if context else None


def _read_adapters(listed: object) -> dict[str, dict[str, object]]:
    """Names them by number, since a path may say more than a report should."""
    ids = [found for entry in as_list(listed) if (found := as_count(dig(entry, "id"))) is not None]
    names = {f"lora-{chosen}": chosen for chosen in ids}
    names |= {BASE_MODEL: -1} if ids else {}  # by default all are on
    return {name: {"lora": [{"id": each, "scale": float(each == names[name])} for each in ids]} for name in names}


register_engine(
    EngineProfile(
        "llama.cpp",
        refuser="engine",
        refusals={"length": r"exceed_context_size|exceeds the available context size", "server": r"loading model"},
        # It fails every request that is under way, so this is an error, and no honest shedding.
        pool_full_words=r"context size has been exceeded",
        owner="llamacpp",
        context_field=("meta", "n_ctx"),
        info_paths=("/props",),
        read_info=_read_info,
        adapters_path="/lora-adapters",
        read_adapters=_read_adapters,
        strain_metrics={"queue": r"llamacpp[:_]requests_deferred"},
        request_gauges=r"llamacpp[:_]requests_(?:processing|deferred)",
    )
)
