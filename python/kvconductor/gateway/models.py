"""One base model: its workers, the router that chooses among them, and the renderer of its prompts."""

import logging
import threading
import time
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass
from functools import cached_property

from kvconductor._common.registration import WorkerKey
from kvconductor.conductor import Conductor
from kvconductor.coordinator import Router
from kvconductor.gateway.discovery import Description, Kind, Rank
from kvconductor.gateway.engines import Engine
from kvconductor.gateway.options import Options
from kvconductor.gateway.subscriptions import EventState
from kvconductor.rendering import Renderer

_log = logging.getLogger(__name__)

# A tokenizer that takes longer to download must not keep the gateway from being ready.
_WARM_UP_SECS = 30

# What a renderer is made from: the kind of engine, the tokenizer, and the model's names.
type _Source = tuple[Kind, str, tuple[str, ...]]


@dataclass(frozen=True)
class Worker:
    """One data-parallel rank of an engine."""

    engine: Engine
    description: Description
    rank: Rank
    events: EventState

    @cached_property
    def name(self) -> str:
        return self.engine.name + (f" rank {self.rank.number}" if len(self.description.ranks) > 1 else "")

    @property
    def registered_key(self) -> WorkerKey:
        return self.engine.name, self.rank.number

    @cached_property
    def key(self) -> WorkerKey:
        """What the router calls it.

        The router shuns a registered worker whose stream is down. So one that serves without events goes by
        a name that the conductor does not know, and for such a name the router trusts its own past choices.
        """
        is_gone = self.events == "unreachable" and not self.engine.is_up
        if is_gone or self.events in ("followed", "connecting"):
            return self.registered_key
        return f"{self.engine.name} without events", self.rank.number

    @cached_property
    def header_lines(self) -> bytes:
        lines = f"host: {self.engine.origin.host_header}\r\n"
        if len(ranks := self.description.ranks) > 1:
            # A server that fronts only its own node's ranks counts them from 0.
            lines += f"x-data-parallel-rank: {ranks.index(self.rank)}\r\n"
        return lines.encode()


class Model:
    def __init__(self, name: str, block_size: int, conductor: Conductor, options: Options) -> None:
        self.name = name
        self.router = Router(conductor, name, block_size=block_size)
        self.router.set_workers([])
        self.renderer: Renderer | None = None  # until it has loaded
        self.workers: list[Worker] = []
        self.candidates: dict[WorkerKey, Worker] = {}
        self.is_up = False
        self.is_warm = False
        self._options = options
        self._earlier: defaultdict[WorkerKey, Counter[str]] = defaultdict(Counter)
        self._totals_lock = threading.RLock()
        self._renderer_source: _Source | None = None
        self._warm_by = time.monotonic() + _WARM_UP_SECS

    def set_workers(self, workers: list[Worker]) -> None:
        up = [worker for worker in workers if worker.engine.is_up]
        candidates = {worker.key: worker for worker in workers}
        if candidates.keys() != self.candidates.keys():
            with self._totals_lock:
                self._carry_totals_over(candidates)
                self.router.set_workers(candidates)
                self.candidates = candidates
        self.workers, self.candidates, self.is_up = workers, candidates, bool(up)
        if not up:
            return
        self._keep_renderer(up)
        is_settled = self.renderer is not None and all(worker.events != "connecting" for worker in up)
        self.is_warm = self.is_warm or is_settled or time.monotonic() > self._warm_by
        for engine in {worker.engine for worker in workers if worker.engine.is_silent}:
            for connection in list(engine.unanswered):
                connection.abort()  # its request goes to an engine that is up

    def totals(self) -> dict[WorkerKey, Counter[str]]:
        """The fields of the router's `WorkerStats` by registered key, over all of a worker's names."""
        with self._totals_lock:
            stats = self.router.worker_stats()
            return {
                worker.registered_key: Counter(asdict(stats[key])) + self._earlier[worker.registered_key]
                for key, worker in self.candidates.items()
            }

    def _carry_totals_over(self, candidates: dict[WorkerKey, Worker]) -> None:
        """The router forgets a name that is no longer a candidate."""
        totals = self.totals()
        earlier: defaultdict[WorkerKey, Counter[str]] = defaultdict(Counter)
        for key, worker in candidates.items():
            source = self._earlier if key in self.candidates else totals
            earlier[worker.registered_key] = source.get(worker.registered_key, Counter())
        self._earlier = earlier

    def _keep_renderer(self, up: list[Worker]) -> None:
        """Loads another when no engine has the last one's files, as at the end of an upgrade."""
        override = self._options.tokenizer_of(self.name)
        urls: dict[_Source, list[str]] = {}
        for worker in up:
            description, origin = worker.description, worker.engine.origin
            source = description.kind, override or description.tokenizer, description.names
            # A certificate is for the host's name, not for its address.
            urls.setdefault(source, []).append(origin.given_url if origin.is_tls else origin.url)
        if self._renderer_source is None or self._renderer_source not in urls:
            source = self._renderer_source = next(iter(urls))
            # A daemon, so that a download never holds up the exit.
            threading.Thread(target=self._load_renderer, args=(source, urls[source][0]), daemon=True).start()
        elif self.renderer is not None and self.renderer.engine_url not in urls[self._renderer_source]:
            self.renderer.engine_url = urls[self._renderer_source][0]

    def _load_renderer(self, source: _Source, engine_url: str) -> None:
        kind, tokenizer, names = source
        try:
            renderer = Renderer(
                tokenizer,
                chat_template=self._options.chat_template_of(self.name),
                engine=kind,
                engine_url=engine_url,
                served_names=names,
                api_key=self._options.engine_api_key,
                **self._options.rendering,
            )
        except Exception:
            _log.exception("the prompts of %s cannot be rendered, so they go by load", self.name)
            return
        if source == self._renderer_source:
            self.renderer = renderer
