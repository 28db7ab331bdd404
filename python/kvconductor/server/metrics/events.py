"""MindIE-Motor's totals of events, over all streams. They never fall, and count nothing twice."""

import itertools
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from kvconductor.server.metrics.text import Labels, counter

_ZMQ = ("zmq_engine", "zmq_pool")
_SOURCES = ("http", *_ZMQ, "replay")

# The help of each counter, and every value of each of its labels.
_COUNTERS: dict[str, tuple[str, dict[str, Labels]]] = {
    "events_total": (
        "Events, by what became of them.",
        {"source": _SOURCES, "status": ("received", "applied", "parse_error", "apply_error", "dropped")},
    ),
    "event_batches_total": ("Batches of events.", {"source": _SOURCES, "status": ("applied", "error")}),
    "zmq_reconnects_total": ("Connections made again.", {"source": _ZMQ}),
    "event_seq_anomalies_total": (
        "Unexpected sequence numbers; out_of_order is a restart.",
        {"source": _SOURCES[1:], "kind": ("gap", "duplicate", "out_of_order")},
    ),
    "event_seq_gap_messages_total": ("Batches that are missing for good.", {"source": _SOURCES[1:]}),
}
# Stands for a stream's own source, which changes when a pool turns out to be an engine.
_LIVE = "live"


class EventTotals:
    """Adds up what each stream has gained since the last scrape, so that a total outlives its streams."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._totals: Counter[Labels] = Counter()
        self._counted: dict[int, dict[Labels, int]] = {}  # by stream id
        self._seen: set[int] = set()  # in this scrape

    def add_posted(self, applied: int | None) -> None:
        """One body of `/events`. None if it was refused."""
        with self._lock:
            self._totals["event_batches_total", "http", "error" if applied is None else "applied"] += 1
            for status in ("received", "applied"):
                self._totals["events_total", "http", status] += applied or 0

    def add_stream(self, stream: Mapping[str, Any]) -> None:
        own_source = "zmq_engine" if stream["role"] == "worker" and stream["tier"] == "npu" else "zmq_pool"
        self._seen.add(stream["stream_id"])
        counted = self._counted.setdefault(stream["stream_id"], {})
        for key, count in _counts(stream):
            # Some counts are differences, and can fall back for a while.
            if count > 0 and (gain := count - counted.get(key, 0)) > 0:
                counted[key] = count
                name, source, *more = key
                with self._lock:
                    self._totals[name, own_source if source == _LIVE else source, *more] += gain

    def end_scrape(self) -> Iterator[bytes]:
        """After `add_stream` for every stream."""
        for gone in self._counted.keys() - self._seen:
            del self._counted[gone]
        self._seen.clear()
        with self._lock:
            totals = self._totals.copy()
        for name, (meaning, labels) in _COUNTERS.items():
            values = {each: totals[name, *each] for each in itertools.product(*labels.values())}
            yield counter(name, meaning, labels, values)


def _counts(stream: Mapping[str, Any]) -> Iterator[tuple[Labels, int]]:
    everything = _outcomes(
        stream["engine_events"] + stream["pool_events"], stream["batches"], stream["skipped"]
    )
    replayed = _outcomes(stream["replayed_events"], stream["replayed_batches"], stream["replayed_skipped"])
    for (name, status), count in replayed.items():
        yield (name, "replay", status), count
        yield (name, _LIVE, status), everything[name, status] - count
    yield ("zmq_reconnects_total", _LIVE), stream["reconnects"]
    yield ("event_seq_anomalies_total", _LIVE, "gap"), stream["gaps"]
    yield ("event_seq_anomalies_total", _LIVE, "duplicate"), stream["duplicates"]
    yield ("event_seq_anomalies_total", _LIVE, "out_of_order"), stream["restarts"]
    yield ("event_seq_gap_messages_total", _LIVE), stream["missed_batches"]


def _outcomes(events: int, batches: int, skipped: Mapping[str, int]) -> dict[tuple[str, str], int]:
    bad_batches, malformed = skipped.get("undecodable_batch", 0), skipped.get("malformed", 0)
    # `unknown_block` counts blocks of events that did apply.
    unusable = sum(skipped.values()) - bad_batches - skipped.get("unknown_block", 0)
    apply_errors = skipped.get("cycle", 0) + skipped.get("internal_error", 0)
    return {
        ("events_total", "received"): events,
        ("events_total", "applied"): events - unusable,
        ("events_total", "parse_error"): malformed + bad_batches,
        ("events_total", "apply_error"): apply_errors,
        ("events_total", "dropped"): unusable - malformed - apply_errors,
        ("event_batches_total", "applied"): batches - bad_batches,
        ("event_batches_total", "error"): bad_batches,
    }
