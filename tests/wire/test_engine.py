import asyncio

import pytest
from support.mock import Mock, Reply

from firedamp.wire import engine
from firedamp.wire.client import Client

VLLM = b"""# TYPE vllm:kv_cache_usage_perc gauge
vllm:kv_cache_usage_perc{engine="0",model_name="smol"} 0.25
vllm:kv_cache_usage_perc{engine="1",model_name="smol"} 0.75
vllm:num_requests_running{engine="0",model_name="smol"} 1.0
"""


@pytest.mark.parametrize(
    ("page", "use"),
    [
        (VLLM, 0.75),
        (b'sglang:token_usage{tp_rank="0"} 0.5\nsglang:token_usage_swa 0.9\n', 0.5),
        (b"llamacpp:requests_processing 1\n", None),
        (b"sglang:token_usage{ \xff nonsense\n", None),
    ],
)
def test_kv_use_is_read_under_each_engines_name(page, use):
    async def read(url):
        async with Client(url) as client:
            return await engine.kv_use(client, None)

    with Mock(pages={"/metrics": Reply([page])}) as mock:
        assert asyncio.run(read(mock.url)) == use
