"""What one driver can hold open. The server is in this process, and the command in another."""

import asyncio
import re
import resource

import psutil
import pytest
import uvloop
from aiohttp import web
from support.mock import DONE, delta, event
from support.runs import Run, finished, started

pytestmark = pytest.mark.slow


class SteadyInjector:
    """Holds the workload's requests until `count` are open at once. Then it notes the memory in use, and answers."""

    def __init__(self, count, *, mid_upload):
        self.count, self.mid_upload = count, mid_upload
        self.open = self.most_open = 0
        self.rss_before = self.rss_when_full = 0
        self.tester = None
        self.full = asyncio.Event()

    async def models(self, _):
        return web.json_response({"data": [{"id": "holder", "max_model_len": 1 << 21}]})

    async def hold(self):
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        if self.open == self.count:
            await asyncio.sleep(2)  # for the tester to fill every buffer that it will
            self.rss_when_full = self.tester.memory_info().rss
            self.full.set()
        await self.full.wait()
        self.open -= 1

    async def chat(self, request):
        is_workload, tail = int(request.headers["X-Request-Id"][-1]) % 2 == 0, b""
        if not is_workload:
            self.rss_before = self.tester.memory_info().rss
        elif self.mid_upload:
            await self.hold()
        async for data in request.content.iter_any():
            tail = (tail + data[-500:])[-500:]
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(event(delta(re.search(rb"Ticket \w+", tail)[0].decode())))
        if is_workload and not self.mid_upload:
            await self.hold()
        usage = {"prompt_tokens": request.content_length // 4, "completion_tokens": 20}
        await response.write_eof(event(delta(finish="stop") | {"usage": usage}) + DONE)
        return response

    async def meet(self, out, prompt_tokens, **options):
        app = web.Application()
        app.add_routes([web.get("/v1/models", self.models), web.post("/v1/chat/completions", self.chat)])
        runner = web.AppRunner(app, handler_cancellation=True)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0, backlog=self.count).start()
            flags = {"target": f"http://127.0.0.1:{runner.addresses[0][1]}", "out": out, "deadline": "100s"}
            flags |= {"requests": self.count, "concurrency": self.count, "prompt-tokens": prompt_tokens}
            with started("run", "--no-floor", *(f"--{k}={v}" for k, v in flags.items()), **options) as child:
                self.tester = psutil.Process(child.pid)
                return await asyncio.to_thread(finished, child)
        finally:
            await runner.cleanup()


@pytest.fixture
def most_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    yield hard
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_one_driver_holds_5000_streams_from_a_soft_limit_of_1024_files(tmp_path, most_files):
    def lower_limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, most_files))

    holder = SteadyInjector(5000, mid_upload=False)
    output = uvloop.run(holder.meet(tmp_path, 400, preexec_fn=lower_limit))
    print(f"{(holder.rss_when_full - holder.rss_before) / 1e6:.0f} MB added")
    assert (holder.most_open, output.status, Run(tmp_path).outcomes) == (5000, 0, {"useful"}), output.text


def test_200_million_token_uploads_to_a_slow_reader_add_under_200_mb(tmp_path):
    holder = SteadyInjector(200, mid_upload=True)
    output = uvloop.run(holder.meet(tmp_path, 1 << 20))
    added_mb = (holder.rss_when_full - holder.rss_before) / 1e6
    print(f"{added_mb:.0f} MB added")
    assert (holder.most_open, output.status, Run(tmp_path).outcomes) == (200, 0, {"useful"}), output.text
    assert 0 < added_mb < 200
