"""The engines behind the user's URLs as they come and go, and the models that they serve."""

import asyncio
import contextlib
import logging
from collections import defaultdict
from typing import NamedTuple

import aiohttp

from kvconductor._common.registration import WorkerKey
from kvconductor.conductor import Conductor
from kvconductor.gateway.addresses import Origin
from kvconductor.gateway.discovery import Load
from kvconductor.gateway.engines import ANSWER_SECS, Engine
from kvconductor.gateway.models import Model, Worker
from kvconductor.gateway.options import Options
from kvconductor.gateway.subscriptions import Subscriptions

_log = logging.getLogger(__name__)

_RESOLVE_SECS = 2
_POLL_SECS = 0.5
# A larger fleet is polled less often, so that polling takes under a tenth of a core.
_MAX_POLLS_A_SECOND = 100
_UPDATE_SECS = 1
_UPDATE_WHILE_WARMING_SECS = 0.05


class Served(NamedTuple):
    """Where requests for one model name can go."""

    model: Model
    excluded: tuple[WorkerKey, ...]  # the model's workers that are down, or lack this adapter or alias


class Fleet:
    """Lives on the event loop. Its dictionaries are replaced and never changed, so threads may read them."""

    def __init__(self, conductor: Conductor, options: Options) -> None:
        self.engines: dict[str, Engine] = {}
        self.models: dict[str, Model] = {}
        self.workers_of: dict[Engine, list[Worker]] = {}
        self.unresolved: dict[str, str] = {}  # URLs whose host has no address, and why
        self._conductor = conductor
        self._options = options
        self._given = [Origin.parse(url) for url in options.urls]
        self._subscriptions = Subscriptions(conductor)
        self._served: dict[str, Served] = {}
        self._resolved: dict[Origin, list[Origin]] = {}
        self._watchers: dict[str, asyncio.Task[None]] = {}
        self._changed = asyncio.Event()
        self._has_looked_at_all = False

    @property
    def is_ready(self) -> bool:
        """It waits for a look at every engine, or the first to answer would get all the early requests."""
        return self._has_looked_at_all and any(
            model.is_up and model.is_warm for model in self.models.values()
        )

    @property
    def is_whole(self) -> bool:
        """Whether it knows what every URL serves, and so that any other model does not exist."""
        return self._has_looked_at_all and not self.unresolved and len(self.workers_of) == len(self.engines)

    def find(self, name: str | None) -> Served | None:
        """A name that nobody lists goes to the only model, whose engine may know better."""
        if name is not None and (served := self._served.get(name)):
            return served
        models = [model for model in self.models.values() if model.workers]
        if len(models) == 1 or (models and name is None):
            return self._served[max(models, key=lambda model: model.is_up).name]
        return None

    async def follow(self) -> None:
        """Runs until it is cancelled."""
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=ANSWER_SECS),
            skip_auto_headers=[
                "accept-encoding"
            ],  # compressing its metrics costs an engine more than it saves
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        async with session, asyncio.TaskGroup() as tasks:
            for given in set(self._given):
                tasks.create_task(self._resolve(given, session, tasks))
            while True:
                self._changed.clear()
                await self._update()
                is_warming = any(model.is_up and not model.is_warm for model in self.models.values())
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_UPDATE_WHILE_WARMING_SECS if is_warming else _UPDATE_SECS):
                        await self._changed.wait()

    async def _resolve(self, given: Origin, session: aiohttp.ClientSession, tasks: asyncio.TaskGroup) -> None:
        while True:
            unresolved = {}
            try:
                self._resolved[given] = await given.resolve()
            except OSError as error:
                if given.url not in self.unresolved:
                    _log.warning("%s has no address: %s", given.host, error)
                unresolved[given.url] = error.strerror or str(error)
                # The fault may be the name server's, so the engines that still answer stay.
                known = self._resolved.get(given, [])
                self._resolved[given] = [origin for origin in known if self.engines[origin.name].is_up]
            others = {url: why for url, why in self.unresolved.items() if url != given.url}
            self.unresolved = others | unresolved
            self._set_engines(session, tasks)
            if given.is_fixed and not unresolved:
                return
            await asyncio.sleep(_RESOLVE_SECS)

    def _set_engines(self, session: aiohttp.ClientSession, tasks: asyncio.TaskGroup) -> None:
        origins = {origin.name: origin for given in self._given for origin in self._resolved.get(given, ())}
        if origins.keys() == self.engines.keys():
            return
        for name in self.engines.keys() - origins.keys():
            _log.info("engine %s has left", name)
            self._watchers.pop(name).cancel()
        self.engines = {
            name: self.engines.get(name) or Engine(origin, self._options, session)
            for name, origin in origins.items()
        }
        for name in self.engines.keys() - self._watchers.keys():
            watch = self.engines[name].watch(self._poll_secs, self._changed.set, self._report)
            self._watchers[name] = tasks.create_task(watch)
        self._changed.set()

    def _poll_secs(self) -> float:
        return max(_POLL_SECS, len(self.engines) / _MAX_POLLS_A_SECOND)

    def _report(self, engine: Engine, loads: list[Load]) -> None:
        for worker, load in zip(self.workers_of.get(engine, ()), loads, strict=False):
            router = self.models[worker.description.names[0]].router
            router.report_load(worker.key, running=load.running, waiting=load.waiting)

    async def _update(self) -> None:
        described = {engine: engine.description for engine in self.engines.values() if engine.description}
        has_looked_at_all = self._has_looked_at_all or (
            self._resolved.keys() == set(self._given)
            and all(engine.was_looked_at for engine in self.engines.values())
        )
        by_name = {engine.name: description for engine, description in described.items()}
        states = await asyncio.to_thread(self._subscriptions.update, by_name, are_all_known=has_looked_at_all)
        self.workers_of = {
            engine: [Worker(engine, own, rank, states[engine.name, rank.number]) for rank in own.ranks]
            for engine, own in described.items()
        }
        self._update_models()
        self._has_looked_at_all = has_looked_at_all

    def _update_models(self) -> None:
        workers_by_model: defaultdict[str, list[Worker]] = defaultdict(list)
        for workers in self.workers_of.values():
            workers_by_model[workers[0].description.names[0]] += workers
        self.models = self.models | {
            name: Model(name, workers[0].description.block_size, self._conductor, self._options)
            for name, workers in workers_by_model.items()
            if name not in self.models
        }
        for name, model in self.models.items():
            model.set_workers(workers_by_model[name])

        # Where two models share an alias, one that is up has it. A model always has its own name.
        served: dict[str, Served] = {}
        for model in sorted(self.models.values(), key=lambda model: model.is_up):
            having: defaultdict[str, list[Worker]] = defaultdict(list)
            for worker in model.workers:
                for name in (*worker.description.names, *worker.description.adapters):
                    having[name].append(worker)
            served |= {name: _served(model, workers) for name, workers in having.items()}
        self._served = served | {
            name: _served(model, model.workers)
            for name, model in self.models.items()
            if model.workers or name not in served
        }


def _served(model: Model, workers: list[Worker]) -> Served:
    # If all seem down, trying them costs little, and the polls may be wrong or late.
    usable = [worker for worker in workers if worker.engine.is_up] or workers
    return Served(model, tuple(model.candidates.keys() - {worker.key for worker in usable}))
