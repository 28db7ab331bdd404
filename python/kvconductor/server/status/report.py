"""The body of `GET /status`."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from kvconductor.conductor import Conductor
from kvconductor.server.status import findings
from kvconductor.server.status.findings import Row, Rule
from kvconductor.server.status.history import History

_NAMED_SUBJECTS = 5
_STREAM_FIELDS = ("endpoint", "state", "last_seq", "gaps", "skipped")
_WORST_FIRST = ("error", "warning", "ok")


def build_report(conductor: Conductor, history: History) -> dict[str, Any]:
    subjects: defaultdict[Rule, list[str]] = defaultdict(list)

    def judge(rules: Sequence[Rule], row: Row, name: str) -> str:
        broken = list(findings.examine(rules, row, name))
        for rule, subject in broken:
            subjects[rule].append(subject)
        return _worst(rule.severity for rule, _ in broken)

    streams = conductor.streams()
    streams_of = defaultdict(list)
    for stream in streams:
        streams_of[stream["instance_id"], stream["dp_rank"]].append(stream)

    workers = []
    for member in sorted(conductor.members(), key=_natural_order):
        name = member["instance_id"] + (f" rank {member['dp_rank']}" if member["dp_rank"] else "")
        own = [
            {field: stream[field] for field in _STREAM_FIELDS}
            | {"summary": _summary(stream), "health": judge(findings.STREAM_RULES, stream, name)}
            for stream in streams_of[member["instance_id"], member["dp_rank"]]
        ]
        health = _worst([judge(findings.WORKER_RULES, member, name), *(each["health"] for each in own)])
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
        judge(findings.MODEL_RULES, row, name if tenant == "default" else f"{name} of {tenant}")

    recent = history.recent()
    judge(
        findings.SERVER_RULES,
        {
            "ready": conductor.ready(),
            "etcd_is_away": conductor.etcd_is_away(),
            "unknown_model": recent.unknown_model,
        },
        "this replica",
    )

    return {
        "health": _worst(rule.severity for rule in subjects),
        "verdict": _verdict(len(subjects), len(workers)),
        "findings": [_finding(rule, subjects[rule]) for rule in sorted(subjects, key=_by_severity)],
        "workers": workers,
        "recent": history.traffic(recent),
        "history": history.samples(),
    }


def _worst(healths: Iterable[str]) -> str:
    return min(healths, key=_WORST_FIRST.index, default="ok")


def _by_severity(rule: Rule) -> tuple[int, str]:
    return _WORST_FIRST.index(rule.severity), rule.code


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


def _finding(rule: Rule, subjects: list[str]) -> dict[str, Any]:
    words = {"code": rule.code, "severity": rule.severity, "title": rule.title, "remedy": rule.remedy}
    return words | {"count": len(subjects), "subjects": subjects[:_NAMED_SUBJECTS]}
