"""A directory over HTTP and path-style S3, on loopback, with a delay added to every request."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web

DELAY_SECONDS = 0.03


@dataclass
class Traffic:
    url: str = ""
    requests: int = 0
    sent_bytes: int = 0


@contextmanager
def serve_with_latency(directory: Path) -> Iterator[Traffic]:
    traffic = Traffic()

    async def handle_request(request: web.Request) -> web.StreamResponse:
        await asyncio.sleep(DELAY_SECONDS)
        traffic.requests += 1
        file = directory / request.path.lstrip("/")
        if not file.is_file():
            return web.Response(status=404)
        if request.method == "GET":
            traffic.sent_bytes += len(range(file.stat().st_size)[request.http_range])
        return web.FileResponse(file)

    async def start_server() -> web.ServerRunner:
        runner = web.ServerRunner(web.Server(handle_request, access_log=None))  # type: ignore[arg-type]
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
        return runner

    loop = asyncio.new_event_loop()
    runner = loop.run_until_complete(start_server())
    traffic.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    threading.Thread(target=loop.run_forever, daemon=True).start()
    try:
        yield traffic
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result(60)
        loop.call_soon_threadsafe(loop.stop)
