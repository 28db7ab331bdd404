"""Which engine has which stored response. Only that engine can continue, show or cancel it."""

import asyncio
import re
from collections import OrderedDict
from collections.abc import Iterable, Mapping

import aiohttp

from kvconductor._common.registration import WorkerKey
from kvconductor.gateway.engines import Engine
from kvconductor.gateway.fleet import Fleet
from kvconductor.gateway.models import Worker

_MAX_REMEMBERED = 100_000
# Any other text in a path could lead to another route of the engine.
_PLAIN_ID = re.compile(r"\w[\w.:-]{0,255}", re.ASCII)
# The first id of a reply is the response's own, whether it is streamed or whole.
_ID = re.compile(rb'"id": ?"([^"\\]{1,256})"')


class StoredResponses:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._makers: OrderedDict[str, WorkerKey] = OrderedDict()  # oldest first

    def note(self, start_of_reply: bytes, worker: Worker) -> None:
        if found := _ID.search(start_of_reply):
            self._makers[found[1].decode(errors="replace")] = worker.registered_key
            if len(self._makers) > _MAX_REMEMBERED:
                self._makers.popitem(last=False)

    async def find(self, response_id: str, credentials: Mapping[str, str]) -> list[Worker]:
        """The worker that made it if that is known, else all of the engine that has it, else none."""
        fleet = self._fleet
        name, rank = self._makers.get(response_id, ("", 0))
        if (engine := fleet.engines.get(name)) in fleet.workers_of:
            workers = fleet.workers_of[engine]
            return [worker for worker in workers if worker.rank.number == rank] or workers
        if not _PLAIN_ID.fullmatch(response_id):
            return []
        # Another gateway relayed it, or this one before a restart.
        engine = await _ask((each for each in fleet.workers_of if each.is_up), response_id, credentials)
        return fleet.workers_of.get(engine, []) if engine else []


async def _ask(engines: Iterable[Engine], response_id: str, credentials: Mapping[str, str]) -> Engine | None:
    async def has_it(engine: Engine) -> Engine | None:
        try:
            status, _ = await engine.get(f"/v1/responses/{response_id}", credentials)
        except aiohttp.ClientError, TimeoutError:
            return None
        return engine if status == 200 else None

    questions = [asyncio.create_task(has_it(engine)) for engine in engines]
    try:
        for answer in asyncio.as_completed(questions):
            if engine := await answer:
                return engine
        return None
    finally:
        for question in questions:
            question.cancel()
