"""Each worker's figures, gathered from its router and the conductor. Pages, metrics and findings use them."""

from collections import Counter, deque
from dataclasses import dataclass

from kvconductor.conductor import Conductor
from kvconductor.gateway.fleet import Fleet
from kvconductor.gateway.models import Worker

# Findings judge the last five minutes, so that they go away when their cause does.
MARK_SECS = 60
_MARKS = 5


@dataclass(frozen=True)
class WorkerFigures:
    worker: Worker
    model: str
    state: str  # "up", "down" or "failing"
    open_requests: int  # those of other gateways and clients too
    cached_tokens: int | None  # on its device, if its events are followed
    totals: Counter[str]  # the fields of the router's WorkerStats, and `evicted_tokens`
    lately: Counter[str]


class Workers:
    """Its methods block, so they belong on a thread."""

    def __init__(self, fleet: Fleet, conductor: Conductor) -> None:
        self._fleet = fleet
        self._conductor = conductor
        self._marks: deque[dict[str, Counter[str]]] = deque([{}], maxlen=_MARKS)

    def mark(self) -> None:
        self._marks.append({each.worker.name: each.totals for each in self.figures()})

    def figures(self) -> list[WorkerFigures]:
        conductor, oldest = self._conductor, self._marks[0]
        streams = {(row["instance_id"], row["dp_rank"]): row for row in conductor.streams()}
        members = {(row["instance_id"], row["dp_rank"]): row for row in conductor.members()}
        figures = []
        for model in self._fleet.models.values():
            totals_of, health, loads = model.totals(), model.router.health(), model.router.loads()
            for worker in model.workers:
                key, cached = worker.registered_key, None
                totals = totals_of.get(key, Counter())
                if worker.events == "followed" and key in streams and key in members:
                    block_size, blocks = streams[key]["block_size"], members[key]["blocks"]
                    cached = blocks["npu"] * block_size
                    kept = sum(blocks.values()) + members[key]["waiting_blocks"]
                    totals["evicted_tokens"] = max(0, streams[key]["stored_blocks"] - kept) * block_size
                state = health.get(worker.key, "up") if worker.engine.is_up else "down"
                open_requests = loads[worker.key].requests if worker.key in loads else 0
                lately = totals - oldest.get(worker.name, Counter())
                figures.append(
                    WorkerFigures(worker, model.name, state, open_requests, cached, totals, lately)
                )
        return figures
