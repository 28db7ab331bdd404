"""`kvconductor gateway` as a child process, on loopback."""

import asyncio
import contextlib
import os
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass

import aiohttp

from kvconductor.errors import UnavailableError

_READY_SECS = 60


@dataclass(frozen=True)
class GatewayProcess:
    pid: int
    url: str  # without /v1
    status_url: str


@contextlib.asynccontextmanager
async def running_gateway(*arguments: str) -> AsyncIterator[GatewayProcess]:
    """Enters once it is ready."""
    # The user's settings may name a token or a state directory, where simulated engines have no place.
    env = {name: value for name, value in os.environ.items() if not name.startswith("KVCONDUCTOR_")}
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "kvconductor", "gateway", "--drain-secs=1", *arguments),
        env=env | {"KVCONDUCTOR_LOG_LEVEL": "error"},
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        assert process.stdout is not None
        async with asyncio.timeout(_READY_SECS):
            lines = [(await process.stdout.readline()).decode().split() for _ in range(2)]
            if not all(lines):
                raise UnavailableError("the gateway did not start; its standard error says why")
            gateway = GatewayProcess(process.pid, lines[0][-1].removesuffix("/v1"), lines[1][-1])
            await wait_for(f"{gateway.url}/ready")
        yield gateway
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
        await process.wait()


async def wait_for(url: str) -> None:
    """Returns once it answers 200."""
    async with aiohttp.ClientSession() as session:
        while True:
            with contextlib.suppress(aiohttp.ClientConnectionError):
                async with session.get(url) as reply:
                    if reply.status == 200:
                        return
            await asyncio.sleep(0.02)
