"""Prometheus metrics, under upstream's names. They are read from the conductor at each scrape."""

import functools
import itertools
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from kvconductor._common.registration import Tier
from kvconductor.conductor import Conductor

if TYPE_CHECKING:
    from kvconductor._core import Histogram, ModelStatus, QueryStats

type _Labels = tuple[str, ...]
type _Row = Mapping[str, Any]

_NAMESPACE = "kv_conductor"
_TIERS: dict[str, Tier] = {"hbm": "npu", "cpu": "cpu", "disk": "disk"}
_ZMQ = ("zmq_engine", "zmq_pool")
_SOURCES = ("http", *_ZMQ, "replay")
_CONNECTED = ("live", "replaying")

# Upstream's counters of events: their help, and every value of each label.
_EVENT_COUNTERS: dict[str, tuple[str, dict[str, _Labels]]] = {
    "events": (
        "Events, by what became of them.",
        {"source": _SOURCES, "status": ("received", "applied", "parse_error", "apply_error", "dropped")},
    ),
    "event_batches": ("Batches of events.", {"source": _SOURCES, "status": ("applied", "error")}),
    "zmq_reconnects": ("Connections made again.", {"source": _ZMQ}),
    "event_seq_anomalies": (
        "Unexpected sequence numbers; out_of_order is a restart.",
        {"source": _SOURCES[1:], "kind": ("gap", "duplicate", "out_of_order")},
    ),
    "event_seq_gap_messages": ("Batches that are missing for good.", {"source": _SOURCES[1:]}),
}


class Metrics:
    def __init__(self, conductor: Conductor) -> None:
        self._conductor = conductor
        self._lock = threading.Lock()
        # A total must not fall when a stream goes, so it adds up what each stream gained between scrapes.
        self._totals: Counter[_Labels] = Counter()
        self._last_seen: dict[_Labels, Counter[_Labels]] = {}
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(_NAMESPACE, registry=self.registry)

    def post_events(self, body: bytes) -> int:
        """`Conductor.post_events`, counted."""
        counts = {("event_batches", "http", "error"): 1}
        try:
            applied = self._conductor.post_events(body)
            counts = {("event_batches", "http", "applied"): 1}
            counts |= {("events", "http", status): applied for status in ("received", "applied")}
            return applied
        finally:
            with self._lock:
                self._totals.update(counts)

    def collect(self) -> Iterator[Metric]:
        conductor = self._conductor
        with self._lock:
            streams = conductor.streams()
            seen = {(*_worker(stream), stream["tier"]): _event_counts(stream) for stream in streams}
            for key, counts in seen.items():
                before = self._last_seen.get(key, Counter())
                self._totals.update(counts - before if counts >= before else counts)
            self._last_seen, totals = seen, self._totals.copy()
        for name, (meaning, labels) in _EVENT_COUNTERS.items():
            values = {each: totals[name, *each] for each in itertools.product(*labels.values())}
            yield _counter(name, meaning, labels, values)
        yield from _query_metrics(conductor.index.query_stats())
        yield from _index_metrics(conductor.index.model_status(), conductor.members(), streams)
        yield from _stream_metrics(streams)
        yield _gauge("ready", "1 once restoring and the first replays are over.", (), {(): conductor.ready()})
        yield _gauge("etcd_away", "1 while a replica cannot reach etcd.", (), {(): conductor.etcd_is_away()})


def _event_counts(stream: _Row) -> Counter[_Labels]:
    """One stream's part of upstream's counters."""
    source = "zmq_engine" if stream["role"] == "worker" and stream["tier"] == "npu" else "zmq_pool"
    skipped: Counter[str] = Counter(stream["skipped"])
    del skipped["unknown_block"]  # counts blocks of events that did apply
    bad_batches = skipped.pop("undecodable_batch", 0)
    received = stream["engine_events"] + stream["pool_events"]
    apply_errors = skipped["cycle"] + skipped["internal_error"]
    return Counter(
        {
            ("events", source, "received"): received,
            ("events", source, "applied"): max(received - skipped.total(), 0),
            ("events", source, "parse_error"): skipped["malformed"] + bad_batches,
            ("events", source, "apply_error"): apply_errors,
            ("events", source, "dropped"): skipped.total() - skipped["malformed"] - apply_errors,
            ("event_batches", source, "applied"): stream["batches"] - bad_batches,
            ("event_batches", source, "error"): bad_batches,
            ("event_batches", "replay", "applied"): stream["replayed_batches"],
            ("zmq_reconnects", source): stream["reconnects"],
            ("event_seq_anomalies", source, "gap"): stream["gaps"],
            ("event_seq_anomalies", source, "duplicate"): stream["duplicates"],
            ("event_seq_anomalies", source, "out_of_order"): stream["restarts"],
            ("event_seq_gap_messages", source): stream["missed_batches"],
        }
    )


def _query_metrics(stats: QueryStats) -> Iterator[Metric]:
    routes = stats["routes"]

    def by_route(*results: str) -> dict[_Labels, int]:
        return {(name, each): routes[name]["results"].get(each, 0) for name in routes for each in results}

    def by_tier(counts: Mapping[str, int]) -> dict[_Labels, int]:
        return {(label,): counts[tier] for label, tier in [*_TIERS.items(), ("any", "any")]}

    results = by_route("hit", "miss", "empty", "bad_request", "no_indexer", "error")
    yield _counter("queries", "Queries; one without a match is empty.", ("endpoint", "result"), results)
    errors = by_route("bad_request", "no_indexer", "internal")
    yield _counter("query_errors", "Refused queries.", ("endpoint", "reason"), errors)
    durations = {(name,): route["duration"] for name, route in routes.items()}
    yield _histogram("query_duration_seconds", "Time in the index.", ("endpoint",), durations)
    stages = {(name, stage): each for name in routes for stage, each in routes[name]["stages"].items()}
    yield _histogram("query_stage_duration_seconds", "The same by stage.", ("endpoint", "stage"), stages)

    answered, tokens, hits = stats["answered"], stats["query_tokens"], by_tier(stats["tier_hits"])
    outcomes = {(*tier, "hit"): count for tier, count in hits.items()}
    outcomes |= {(*tier, "miss"): answered - count for tier, count in hits.items()}
    yield _counter(
        "tier_queries", "Answered queries, by whether a tier matched.", ("tier", "result"), outcomes
    )
    rates = {tier: count / (answered or 1) for tier, count in hits.items()}
    yield _gauge("tier_hit_rate", "Share of all answered queries that a tier matched.", ("tier",), rates)
    yield _counter(
        "predicted_hit_blocks", "Blocks of each best match.", ("tier",), by_tier(stats["hit_blocks"])
    )
    yield _counter(
        "predicted_hit_tokens", "Tokens of each best match.", ("tier",), by_tier(stats["hit_tokens"])
    )
    yield _counter("query_tokens", "Tokens of answered queries.", (), {(): tokens})
    coverage = stats["hit_tokens"]["any"] / (tokens or 1)
    yield _gauge("predicted_token_coverage_ratio", "Share of all tokens that matched.", (), {(): coverage})
    yield _histogram(
        "predicted_token_coverage_ratio_dist", "The same per query.", (), {(): stats["coverage"]}
    )


def _index_metrics(
    models: list[ModelStatus], members: Sequence[_Row], streams: Sequence[_Row]
) -> Iterator[Metric]:
    blocks = {(label,): sum(model["blocks"][tier] for model in models) for label, tier in _TIERS.items()}
    total = sum(blocks.values())
    yield _gauge(
        "index_blocks", "Blocks, summed over their holders.", ("tier",), blocks | {("total",): total}
    )
    waiting = {
        ("offload",): sum(model["announced_blocks"] for model in models),
        ("content",): sum(model["remembered_blocks"] for model in models),
        ("pending_pool",): sum(model["pending_pool_blocks"] for model in models),
    }
    yield _gauge("index_offload_cache_entries", "Hashes that wait or are remembered.", ("kind",), waiting)
    holding = sum(any(member["blocks"].values()) for member in members)
    effective = max(holding, len({_worker(stream) for stream in streams if stream["state"] in _CONNECTED}))
    for name, meaning, value in (
        ("registered_workers", "Workers and pools.", len(members)),
        ("effective_workers", "Those with blocks or those with a connection, whichever are more.", effective),
        ("index_entries", "Pairs of a model and a tenant.", len(models)),
        ("index_valid", "1 if there are blocks and effective workers.", bool(total and effective)),
    ):
        yield _gauge(name, meaning, (), {(): value})


def _stream_metrics(streams: Sequence[_Row]) -> Iterator[Metric]:
    labels = ("instance_id", "dp_rank", "endpoint")
    by_labels = {(*_worker(stream), stream["endpoint"]): stream for stream in streams}

    def of_each(field: str) -> dict[_Labels, float]:
        return {key: stream[field] for key, stream in by_labels.items()}

    connected = {key: stream["state"] in _CONNECTED for key, stream in by_labels.items()}
    yield _gauge("stream_connected", "1 if a stream is live or replaying.", labels, connected)
    yield _gauge("stream_complete", "0 once batches are missing for good.", labels, of_each("complete"))
    yield _gauge("stream_lag_seconds", "How long batches have been waiting.", labels, of_each("lag_seconds"))
    yield _counter("stream_gaps", "Gaps in a stream's numbers.", labels, of_each("gaps"))
    yield _counter("stream_replays", "Replays that a stream has asked for.", labels, of_each("replays"))
    skipped = {
        (*key, reason): count
        for key, stream in by_labels.items()
        for reason, count in stream["skipped"].items()
    }
    yield _counter("stream_skipped_events", "Events that could not be used.", (*labels, "reason"), skipped)


def _worker(stream: _Row) -> _Labels:
    return stream["instance_id"], str(stream["dp_rank"])


def _scalars(
    kind: type[CounterMetricFamily | GaugeMetricFamily],
    name: str,
    meaning: str,
    labels: Iterable[str],
    values: Mapping[Any, float],
) -> Metric:
    family = kind(f"{_NAMESPACE}_{name}", meaning, labels=list(labels))
    for label_values, value in values.items():
        family.add_metric(label_values, value)
    return family


_counter = functools.partial(_scalars, CounterMetricFamily)
_gauge = functools.partial(_scalars, GaugeMetricFamily)


def _histogram(name: str, meaning: str, labels: _Labels, values: Mapping[Any, Histogram]) -> Metric:
    family = HistogramMetricFamily(f"{_NAMESPACE}_{name}", meaning, labels=labels)
    for label_values, each in values.items():
        bounds = [*(f"{bound:g}" for bound in each["bounds"]), "+Inf"]
        family.add_metric(
            label_values, list(zip(bounds, itertools.accumulate(each["counts"]), strict=True)), each["sum"]
        )
    return family
