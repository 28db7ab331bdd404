"""One engine, and the polling that tells whether it is up, what it serves and how busy it is."""

import asyncio
import functools
import itertools
import logging
import random
import ssl
from collections.abc import Callable, Mapping

import aiohttp

from kvconductor.gateway.addresses import Origin
from kvconductor.gateway.connections import Connection, Pool
from kvconductor.gateway.discovery import Description, Load, NotServingError, describe, read_loads
from kvconductor.gateway.options import Options

_log = logging.getLogger(__name__)

# Adapters come and go while an engine runs, and it may restart between two polls.
_POLLS_A_DESCRIPTION = 10
# An engine's front end can be slow under load, so one that does not answer is given this long.
ANSWER_SECS = 10


class Engine:
    def __init__(self, origin: Origin, options: Options, session: aiohttp.ClientSession) -> None:
        self.origin = origin
        self.name = origin.name
        self.description: Description | None = None  # the last one, also while it is down
        self.is_up = False
        self.problem: str | None = None  # why it is down; None before the first look
        self.is_silent = False  # down without having closed its connections
        self.pool = Pool(origin, _tls_context() if origin.is_tls else None)
        self.unanswered: set[Connection] = set()  # relayed requests that wait for their first byte
        self._options = options
        self._session = session

    @property
    def was_looked_at(self) -> bool:
        return self.is_up or self.problem is not None

    async def get(self, path: str, headers: Mapping[str, str]) -> tuple[int, bytes]:
        """Raises aiohttp.ClientError or TimeoutError."""
        origin = self.origin
        async with self._session.get(
            origin.url + path,
            headers={"host": origin.host_header, **headers},
            allow_redirects=False,
            ssl=_tls_context() if origin.is_tls else True,
            server_hostname=origin.host if origin.is_tls else None,
        ) as reply:
            return reply.status, await reply.read()

    async def watch(
        self,
        poll_secs: Callable[[], float],
        on_change: Callable[[], None],
        on_loads: Callable[[Engine, list[Load]], None],
    ) -> None:
        """Polls until it is cancelled."""
        options = self._options
        key = {"authorization": f"Bearer {options.engine_api_key}"} if options.engine_api_key else {}
        get = functools.partial(self.get, headers=key)
        try:
            for poll in itertools.count():
                before = self.description, self.is_up, self.problem
                try:
                    if self.description is None or not self.is_up or poll % _POLLS_A_DESCRIPTION == 0:
                        self.description = await describe(
                            get, self.origin.address, options.events_port, options.replay_port
                        )
                    on_loads(self, await read_loads(get, self.description))
                except TimeoutError:
                    self._note(f"no answer within {ANSWER_SECS} s", is_silent=True)
                except (aiohttp.ClientError, NotServingError) as error:
                    self._note(_reason(error))
                else:
                    self._note(None)
                if (self.description, self.is_up, self.problem) != before:
                    on_change()
                self.pool.close_idle()
                # Out of step with other gateways, or they would all see the same idle worker at once.
                await asyncio.sleep(poll_secs() * random.uniform(0.5, 1.5))
        finally:
            self.pool.close_idle(0)

    def _note(self, problem: str | None, *, is_silent: bool = False) -> None:
        if problem is None and not self.is_up:
            _log.info("engine %s is up", self.name)
        elif problem is not None and self.problem is None:
            _log.warning("engine %s is down: %s", self.name, problem)
        self.is_up, self.problem, self.is_silent = problem is None, problem, is_silent


def _reason(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorError) and isinstance(error.os_error, ConnectionRefusedError):
        return "connection refused"
    return str(error) or type(error).__name__


_tls_context = functools.cache(ssl.create_default_context)
