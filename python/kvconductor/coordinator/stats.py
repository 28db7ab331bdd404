"""What a router predicted and what the engines reported."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from prometheus_client import Metric


def _counter(meaning: str) -> int:
    return field(default=0, metadata={"meaning": meaning})


@dataclass(slots=True, kw_only=True)
class WorkerStats:
    """Totals for one worker. Hits are summed over reported requests only, so they compare."""

    requests: int = _counter("Requests routed")
    failures: int = _counter("Requests that failed through the worker's fault")
    first_tokens: int = _counter("Requests whose prefill was seen to end")
    first_token_secs: float = _counter("Their time from the choice to the end of the prefill")
    reported_requests: int = _counter("Requests whose engine reported its cached tokens")
    prompt_tokens: int = _counter("Prompt tokens of the reported requests")
    predicted_hit_tokens: int = _counter("Their cached tokens as the router predicted them")
    actual_hit_tokens: int = _counter("Their cached tokens as the engines reported them")
    overpredicted_tokens: int = _counter("Tokens predicted but not hit, summed per request")
    underpredicted_tokens: int = _counter("Tokens hit but not predicted, summed per request")

    def add_report(self, prompt_tokens: int, predicted: int, actual: int) -> None:
        self.reported_requests += 1
        self.prompt_tokens += prompt_tokens
        self.predicted_hit_tokens += predicted
        self.actual_hit_tokens += actual
        self.overpredicted_tokens += max(0, predicted - actual)
        self.underpredicted_tokens += max(0, actual - predicted)


@dataclass(slots=True, kw_only=True)
class RouterStats(WorkerStats):
    """Totals over all workers, since the router was made."""

    unanswered_requests: int = _counter("Requests routed without an answer from the conductor")
    expired_leases: int = _counter("Times that a lease ran out before it was released")

    def metrics(self, **labels: str) -> Iterator[Metric]:
        from prometheus_client.core import CounterMetricFamily

        for counter in fields(self):
            name, meaning = f"kv_conductor_router_{counter.name}", counter.metadata["meaning"]
            family = CounterMetricFamily(name, meaning, labels=list(labels))
            family.add_metric(list(labels.values()), getattr(self, counter.name))
            yield family
