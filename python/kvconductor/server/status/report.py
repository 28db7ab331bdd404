"""The body of `GET /status`."""

import heapq
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvconductor._common.registration import WorkerKey
from kvconductor.conductor import Conductor
from kvconductor.server.extension import Extension
from kvconductor.server.status import findings
from kvconductor.server.status.findings import Check, Row
from kvconductor.server.status.history import RECENT_SECS, Counters, History
from kvconductor.server.transport.limits import LimitHits
from kvconductor.server.views import giving_way

_NAMED_SUBJECTS = 5
_STREAM_FIELDS = ("endpoint", "state", "last_seq", "gaps", "skipped")
_NUMBER = re.compile(r"\d+")
_WORST_FIRST = ("error", "warning", "ok")


class _Findings:
    def __init__(self) -> None:
        self.subjects = defaultdict[Check, list[str]](list)

    def judge(self, checks: Sequence[Check], row: Row, name: str) -> str:
        """Returns the health of `row`."""
        health = "ok"
        for check, subject in findings.examine(checks, row, name):
            self.subjects[check].append(subject)
            health = _worst([health, check.severity])
        return health


@dataclass(frozen=True)
class Reporter:
    conductor: Conductor
    history: History
    limit_hits: LimitHits = field(default_factory=LimitHits)
    extension: Extension | None = None
    started_at: float = field(default_factory=time.monotonic)

    def build(self) -> dict[str, Any]:
        found, recent, extension = _Findings(), self.history.recent(), self.extension
        workers = self._judge_fleet(found)
        self._judge_server(found, recent)
        for check, subject in extension.findings() if extension else ():
            found.subjects[check].append(subject)
        failed = sorted(found.subjects, key=_by_severity)
        return {
            "health": _worst(check.severity for check in failed),
            "verdict": _verdict(len(failed), len(workers)),
            "findings": [_finding(check, found.subjects[check]) for check in failed],
            "workers": workers,
            "recent": self.history.traffic(recent),
            "history": self.history.samples(),
            **({extension.name: extension.section()} if extension else {}),
        }

    def _judge_fleet(self, found: _Findings) -> list[dict[str, Any]]:
        """Returns the workers and pools, those in trouble first."""
        streams_of = defaultdict[WorkerKey, list[dict[str, Any]]](list)
        hidden = set[WorkerKey]()
        salted_stores = Counter[tuple[str, str]]()
        pool_events = 0  # over all models, since a pool's events may be for another than it registered
        for stream in giving_way(self.conductor.iter_streams()):
            key = stream["instance_id"], stream["dp_rank"]
            health = found.judge(findings.STREAM_CHECKS, stream, _name(stream))
            shown = {name: stream[name] for name in _STREAM_FIELDS}
            streams_of[key].append(shown | {"summary": _summary(stream), "health": health})
            if stream["hidden"]:
                hidden.add(key)
            salted_stores[stream["model_name"], stream["tenant_id"]] += stream["salted_stores"]
            pool_events += stream["pool_events"]

        workers = []
        for member in giving_way(self.conductor.iter_members()):
            key, name = (member["instance_id"], member["dp_rank"]), _name(member)
            streams = streams_of.pop(key, [])
            own = found.judge(findings.WORKER_CHECKS, member | {"hidden": key in hidden}, name)
            health = _worst([own, *(each["health"] for each in streams)])
            workers.append(member | {"name": name, "health": health, "streams": streams})
        workers.sort(key=_worker_order)

        for model in self.conductor.index.model_status():
            name, tenant = model["model"], model["tenant_id"]
            row = {**model, "salted_stores": salted_stores[name, tenant], "pool_events": pool_events}
            found.judge(findings.MODEL_CHECKS, row, name if tenant == "default" else f"{name} of {tenant}")
        return workers

    def _judge_server(self, found: _Findings, recent: Counters) -> None:
        health = self.conductor.health()
        for member in health["unstarted"]:
            found.judge(findings.UNSTARTED_CHECKS, member, _name(member))
        row = {
            **health,
            "ready": self.conductor.ready(),
            "etcd_is_away": self.conductor.etcd_is_away(),
            "unknown_model": recent.unknown_model,
            "limits_hit": self.limit_hits.within(RECENT_SECS),
            "uptime_secs": time.monotonic() - self.started_at,
        }
        found.judge(findings.SERVER_CHECKS, row, "this replica")


def _name(member: Row) -> str:
    instance_id, rank = member["instance_id"], member["dp_rank"]
    return f"{instance_id} rank {rank}" if rank else str(instance_id)


def _worst(healths: Iterable[str]) -> str:
    return min(healths, key=_WORST_FIRST.index, default="ok")


def _by_severity(check: Check) -> tuple[int, str]:
    return _WORST_FIRST.index(check.severity), check.code


def _worker_order(worker: Row) -> str:
    """One string, which sorts much faster than a tuple does."""
    return f"{_WORST_FIRST.index(worker['health'])}{_natural_order(worker['name'])}"


def _natural_order(name: str) -> str:
    """Puts prefill-2 before prefill-10."""
    return _NUMBER.sub(lambda number: number[0].zfill(20), name)


def _summary(stream: Row) -> str:
    notes = {
        "hidden": stream["hidden"] and stream["state"] == "live" and not stream["pool_events"],
        "incomplete": not stream["complete"],
        "upper bound": stream["upper_bound"],
    }
    doubts = (f"doubt: {doubt}" for doubt in stream["doubts"])
    return ", ".join([stream["state"], *(note for note, applies in notes.items() if applies), *doubts])


def _verdict(problems: int, workers: int) -> str:
    if problems:
        return f"{problems} problem{'s' if problems > 1 else ''}"
    return "All is well" if workers else "Nothing is registered yet"


def _finding(check: Check, subjects: list[str]) -> dict[str, Any]:
    words = {"code": check.code, "severity": check.severity, "title": check.title, "remedy": check.remedy}
    return words | {
        "count": len(subjects),
        "subjects": heapq.nsmallest(_NAMED_SUBJECTS, subjects, key=_natural_order),
    }
