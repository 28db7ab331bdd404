"""Starts each gateway in each of its cache-aware modes."""

import asyncio
import contextlib
import os
import socket
import subprocess
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NamedTuple

import aiohttp

from kvconductor.demo.process import running_gateway

from ..sides.process import Process
from ..sides.side import OURS

# They pin other versions of our libraries, so they have an environment of their own.
_PEERS = Path(os.environ.get("BENCHES_GATEWAY_PEERS", ".venv/gateway-peers"))
_START_SECS = 30
# Above the share of a new chat that is its header, and below the share of a follow-up that is its history.
_TUNED = ("--cache-threshold", "0.8")


class Proxy(NamedTuple):
    url: str
    process: Process


# smg follows KV events only from gRPC workers, so for HTTP workers it needs no tokenizer.
_SMG = ("smg", "launch", "--policy", "cache_aware", "--disable-tokenizer-autoload")
_VLLM_ROUTER = ("vllm-router", "--policy", "cache_aware")
PEERS: dict[str, tuple[str, ...]] = {
    "smg cache_aware": _SMG,
    "vllm-router cache_aware": _VLLM_ROUTER,
    "vllm-router kv_aware": ("vllm-router", "--policy", "kv_aware"),
}
TUNED_PEERS = {"smg cache_aware 0.8": _SMG + _TUNED, "vllm-router cache_aware 0.8": _VLLM_ROUTER + _TUNED}


@contextlib.asynccontextmanager
async def running(side: str, engines: list[str]) -> AsyncIterator[Proxy]:
    if side == OURS:
        async with running_gateway("--port=0", "--conductor-port=0", *engines) as gateway:
            yield Proxy(gateway.url, Process(gateway.pid))
        return
    program, *flags = (PEERS | TUNED_PEERS)[side]
    port, metrics_port = _free_ports(2)
    flags += ["--host", "127.0.0.1", "--port", port, "--log-level", "error"]
    flags += ["--prometheus-host", "127.0.0.1", "--prometheus-port", metrics_port]
    flags += ["--worker-startup-check-interval", "1", "--worker-urls", *engines]
    with subprocess.Popen([_PEERS / "bin" / program, *flags], stdout=subprocess.DEVNULL) as peer:
        try:
            url = f"http://127.0.0.1:{port}"
            async with asyncio.timeout(_START_SECS):
                await _wait_for_workers(url, len(engines))
            yield Proxy(url, Process(peer.pid))
        finally:
            peer.kill()


def _free_ports(count: int) -> list[str]:
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [str(listener.getsockname()[1]) for listener in listeners]


async def _wait_for_workers(url: str, count: int) -> None:
    async with aiohttp.ClientSession() as session:
        while True:
            await asyncio.sleep(0.1)
            with contextlib.suppress(aiohttp.ClientError):
                async with session.get(f"{url}/workers") as reply:
                    workers = (await reply.json())["workers"]
                if sum(worker["is_healthy"] for worker in workers) == count:
                    await asyncio.sleep(0.5)  # for its subscriptions
                    return
