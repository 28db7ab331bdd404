"""What a router predicted and what the engines reported."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from prometheus_client import Metric


def _counter(meaning: str) -> int:
    return field(default=0, metadata={"meaning": meaning})


@dataclass(slots=True)
class RouterStats:
    """Totals since the router was made. Hits are summed over reported requests only, so they compare."""

    requests: int = _counter("Requests routed")
    unanswered_requests: int = _counter("Requests balanced by load, because the conductor gave no answer")
    expired_leases: int = _counter("Leases that ran out before they were released")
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

    def metrics(self, **labels: str) -> Iterator[Metric]:
        from prometheus_client.core import CounterMetricFamily

        for counter in fields(self):
            name, meaning = f"kv_conductor_router_{counter.name}", counter.metadata["meaning"]
            family = CounterMetricFamily(name, meaning, labels=list(labels))
            family.add_metric(list(labels.values()), getattr(self, counter.name))
            yield family
