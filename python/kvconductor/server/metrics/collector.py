"""The body of `GET /metrics`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from kvconductor._common.registration import Tier
from kvconductor.conductor import Conductor
from kvconductor.server.extension import Extension
from kvconductor.server.metrics.events import EventTotals
from kvconductor.server.metrics.text import (
    NAMESPACE,
    Labels,
    counter,
    family,
    gauge,
    histogram,
    label_set,
    sample,
)
from kvconductor.server.transport.limits import LimitHits
from kvconductor.server.views import giving_way

if TYPE_CHECKING:
    from kvconductor._core import ModelStatus, QueryStats

type _Row = Mapping[str, Any]

_TIERS: dict[str, Tier] = {"hbm": "npu", "cpu": "cpu", "disk": "disk"}
_STREAM_LABELS = ("instance_id", "dp_rank", "endpoint")
# The field of a stream that each shows, and its help.
_STREAM_METRICS = {
    "stream_connected": ("connected", "1 if a stream is live or replaying."),
    "stream_complete": ("complete", "0 once batches are missing for good."),
    "stream_lag_seconds": ("lag_seconds", "How long batches have been waiting."),
    "stream_replay_seconds": ("replay_seconds", "How long the current replay has run; 0 if there is none."),
    "stream_replay_unanswered": ("replay_unanswered", "1 if a publisher is up and its replay socket is not."),
    "stream_gaps_total": ("gaps", "Gaps in a stream's numbers."),
    "stream_replays_total": ("replays", "Replays that a stream has asked for."),
}
_SKIPPED = "stream_skipped_events_total"


class Metrics:
    def __init__(self, conductor: Conductor, limit_hits: LimitHits, extension: Extension | None) -> None:
        self._conductor = conductor
        self._limit_hits = limit_hits
        self.events = EventTotals()
        self._others = CollectorRegistry()
        ProcessCollector(NAMESPACE, registry=self._others)
        if extension:
            self._others.register(extension)

    def scrape(self) -> bytes:
        """For one thread at a time."""
        conductor, connected = self._conductor, set[str]()
        members = giving_way(conductor.iter_members())
        hits = {(limit,): count for limit, count in self._limit_hits.counts.items()}
        return b"".join(
            [
                *self._stream_metrics(connected),
                *self.events.end_scrape(),
                *_query_metrics(conductor.index.query_stats()),
                *_index_metrics(conductor.index.model_status(), members, len(connected)),
                *_health_metrics(conductor),
                counter("http_limit_hits_total", "Clients refused or dropped, by setting.", ("limit",), hits),
                generate_latest(self._others),
            ]
        )

    def _stream_metrics(self, connected: set[str]) -> Iterator[bytes]:
        """Also counts their events, and notes the members that have a connection."""
        samples = defaultdict[str, list[str]](list)
        for stream in giving_way(self._conductor.iter_streams()):
            self.events.add_stream(stream)
            key = stream["instance_id"], str(stream["dp_rank"]), stream["endpoint"]
            stream["connected"] = stream["state"] in ("live", "replaying")
            if stream["connected"]:
                connected.add(f"{stream['instance_id']} {stream['dp_rank']}")
            labels = label_set(_STREAM_LABELS, key)
            for name, (field, _) in _STREAM_METRICS.items():
                samples[name].append(sample(name, labels, stream[field]))
            for reason, count in stream["skipped"].items():
                labels = label_set((*_STREAM_LABELS, "reason"), (*key, reason))
                samples[_SKIPPED].append(sample(_SKIPPED, labels, count))
        for name, (_, meaning) in _STREAM_METRICS.items():
            yield family(
                "counter" if name.endswith("_total") else "gauge", name, meaning, samples.pop(name, ())
            )
        yield family("counter", _SKIPPED, "Events that could not be used.", samples[_SKIPPED])


def _health_metrics(conductor: Conductor) -> Iterator[bytes]:
    health = conductor.health()
    for name, meaning, value in (
        ("ready", "1 once restoring and the first replays are over.", conductor.ready()),
        ("etcd_away", "1 while a replica cannot reach etcd.", conductor.etcd_is_away()),
        ("snapshot_failing", "1 from a failed write until the next snapshot.", bool(health["saving_error"])),
        ("snapshot_timestamp_seconds", "When the last one was saved; 0 if none.", health["saved_at"] or 0),
        ("state_files_set_aside", "Those that this start found damaged.", len(health["set_aside"])),
        ("unrestored_members", "Registrations that are kept but not followed.", len(health["unstarted"])),
    ):
        yield gauge(name, meaning, (), {(): value})
    yield counter(
        "snapshot_failures_total", "Failed writes to state_dir.", (), {(): health["saving_failures"]}
    )


def _query_metrics(stats: QueryStats) -> Iterator[bytes]:
    routes = stats["routes"]

    def by_route(*results: str) -> dict[Labels, int]:
        return {(name, each): routes[name]["results"].get(each, 0) for name in routes for each in results}

    def by_tier(counts: Mapping[str, int]) -> dict[Labels, int]:
        return {(label,): counts[tier] for label, tier in [*_TIERS.items(), ("any", "any")]}

    results = by_route("hit", "miss", "empty", "bad_request", "no_indexer", "error")
    yield counter("queries_total", "Queries; one without a match is empty.", ("endpoint", "result"), results)
    errors = by_route("bad_request", "no_indexer", "internal")
    yield counter("query_errors_total", "Refused queries.", ("endpoint", "reason"), errors)
    durations = {(name,): route["duration"] for name, route in routes.items()}
    yield histogram("query_duration_seconds", "Time in the index.", ("endpoint",), durations)
    stages = {(name, stage): each for name in routes for stage, each in routes[name]["stages"].items()}
    yield histogram("query_stage_duration_seconds", "The same by stage.", ("endpoint", "stage"), stages)

    answered, tokens, hits = stats["answered"], stats["query_tokens"], by_tier(stats["tier_hits"])
    outcomes = {(*tier, "hit"): count for tier, count in hits.items()}
    outcomes |= {(*tier, "miss"): answered - count for tier, count in hits.items()}
    yield counter(
        "tier_queries_total", "Answered queries, by whether a tier matched.", ("tier", "result"), outcomes
    )
    rates = {tier: count / (answered or 1) for tier, count in hits.items()}
    yield gauge("tier_hit_rate", "Share of all answered queries that a tier matched.", ("tier",), rates)
    yield counter(
        "predicted_hit_blocks_total", "Blocks of each best match.", ("tier",), by_tier(stats["hit_blocks"])
    )
    yield counter(
        "predicted_hit_tokens_total", "Tokens of each best match.", ("tier",), by_tier(stats["hit_tokens"])
    )
    yield counter("query_tokens_total", "Tokens of answered queries.", (), {(): tokens})
    coverage = stats["hit_tokens"]["any"] / (tokens or 1)
    yield gauge("predicted_token_coverage_ratio", "Share of all tokens that matched.", (), {(): coverage})
    yield histogram("predicted_token_coverage_ratio_dist", "The same per query.", (), {(): stats["coverage"]})


def _index_metrics(models: list[ModelStatus], members: Iterable[_Row], connected: int) -> Iterator[bytes]:
    blocks = {(label,): sum(model["blocks"][tier] for model in models) for label, tier in _TIERS.items()}
    total = sum(blocks.values())
    yield gauge("index_blocks", "Blocks, summed over their holders.", ("tier",), blocks | {("total",): total})
    waiting = {
        ("offload",): sum(model["announced_blocks"] for model in models),
        ("content",): sum(model["remembered_blocks"] for model in models),
        ("pending_pool",): sum(model["pending_pool_blocks"] for model in models),
    }
    yield gauge("index_offload_cache_entries", "Hashes that wait or are remembered.", ("kind",), waiting)
    holds_blocks = [any(member["blocks"].values()) for member in members]
    effective = max(sum(holds_blocks), connected)
    for name, meaning, value in (
        ("registered_workers", "Workers and pools.", len(holds_blocks)),
        ("effective_workers", "Those with blocks or those with a connection, whichever are more.", effective),
        ("index_entries", "Pairs of a model and a tenant.", len(models)),
        ("index_valid", "1 if there are blocks and effective workers.", bool(total and effective)),
    ):
        yield gauge(name, meaning, (), {(): value})
