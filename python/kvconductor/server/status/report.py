"""The body of `GET /status`."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from kvconductor.conductor import Conductor
from kvconductor.server.extension import Extension
from kvconductor.server.status import findings
from kvconductor.server.status.findings import Check, Row
from kvconductor.server.status.history import History

_NAMED_SUBJECTS = 5
_STREAM_FIELDS = ("endpoint", "state", "last_seq", "gaps", "skipped")
_WORST_FIRST = ("error", "warning", "ok")


def build_report(
    conductor: Conductor, history: History, extension: Extension | None = None
) -> dict[str, Any]:
    subjects: defaultdict[Check, list[str]] = defaultdict(list)

    def judge(checks: Sequence[Check], row: Row, name: str) -> str:
        failed = list(findings.examine(checks, row, name))
        for check, subject in failed:
            subjects[check].append(subject)
        return _worst(check.severity for check, _ in failed)

    streams = conductor.streams()
    streams_of = defaultdict(list)
    for stream in streams:
        streams_of[stream["instance_id"], stream["dp_rank"]].append(stream)

    workers = []
    for member in sorted(conductor.members(), key=_natural_order):
        name = member["instance_id"] + (f" rank {member['dp_rank']}" if member["dp_rank"] else "")
        own = [
            {field: stream[field] for field in _STREAM_FIELDS}
            | {"summary": _summary(stream), "health": judge(findings.STREAM_CHECKS, stream, name)}
            for stream in streams_of[member["instance_id"], member["dp_rank"]]
        ]
        health = _worst([judge(findings.WORKER_CHECKS, member, name), *(each["health"] for each in own)])
        workers.append({**member, "name": name, "health": health, "streams": own})
    workers.sort(key=lambda worker: _WORST_FIRST.index(worker["health"]))

    salted_stores: Counter[tuple[str, str]] = Counter()
    for stream in streams:
        salted_stores[stream["model_name"], stream["tenant_id"]] += stream["salted_stores"]
    # A pool's events may be for another model than its registration names.
    pool_events = sum(stream["pool_events"] for stream in streams)
    for model in conductor.index.model_status():
        name, tenant = model["model"], model["tenant_id"]
        row = {**model, "salted_stores": salted_stores[name, tenant], "pool_events": pool_events}
        judge(findings.MODEL_CHECKS, row, name if tenant == "default" else f"{name} of {tenant}")

    recent = history.recent()
    judge(
        findings.SERVER_CHECKS,
        {
            "ready": conductor.ready(),
            "etcd_is_away": conductor.etcd_is_away(),
            "unknown_model": recent.unknown_model,
        },
        "this replica",
    )

    for check, subject in extension.findings() if extension else ():
        subjects[check].append(subject)

    return {
        **({extension.name: extension.section()} if extension else {}),
        "health": _worst(check.severity for check in subjects),
        "verdict": _verdict(len(subjects), len(workers)),
        "findings": [_finding(check, subjects[check]) for check in sorted(subjects, key=_by_severity)],
        "workers": workers,
        "recent": history.traffic(recent),
        "history": history.samples(),
    }


def _worst(healths: Iterable[str]) -> str:
    return min(healths, key=_WORST_FIRST.index, default="ok")


def _by_severity(check: Check) -> tuple[int, str]:
    return _WORST_FIRST.index(check.severity), check.code


def _natural_order(member: Row) -> tuple[str, int]:
    """Puts prefill-2 before prefill-10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), member["instance_id"]), member["dp_rank"]


def _summary(stream: Row) -> str:
    notes = {
        "hidden": stream["hidden"] and stream["state"] == "live" and not stream["pool_events"],
        "incomplete": not stream["complete"],
        "upper bound": stream["upper_bound"],
    }
    return ", ".join([stream["state"], *(note for note, applies in notes.items() if applies)])


def _verdict(problems: int, workers: int) -> str:
    if problems:
        return f"{problems} problem{'s' if problems > 1 else ''}"
    return "All is well" if workers else "Nothing is registered yet"


def _finding(check: Check, subjects: list[str]) -> dict[str, Any]:
    words = {"code": check.code, "severity": check.severity, "title": check.title, "remedy": check.remedy}
    return words | {"count": len(subjects), "subjects": subjects[:_NAMED_SUBJECTS]}
