"""The gateway's Prometheus metrics, which the conductor's /metrics appends to its own."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from kvconductor.gateway.fleet import Fleet
from kvconductor.gateway.traffic import FIRST_TOKEN_BOUNDS, Traffic
from kvconductor.gateway.workers import WorkerFigures

_PREFIX = "kv_conductor_gateway_"
# A key of `WorkerFigures.totals`, to its metric's name and meaning.
_WORKER_COUNTERS = {
    "requests": ("requests", "Requests sent to the worker"),
    "failures": ("failures", "Requests that it failed"),
    "first_tokens": ("first_tokens", "Requests that got a first token, or a whole reply"),
    "first_token_secs": ("first_token_seconds", "The time that those took"),
    "prompt_tokens": ("prompt_tokens", "Prompt tokens of the requests whose hits it reported"),
    "predicted_hit_tokens": ("predicted_hit_tokens", "Their cached tokens as predicted"),
    "actual_hit_tokens": ("actual_hit_tokens", "Their cached tokens as it reported them"),
}


def collect(fleet: Fleet, traffic: Traffic, workers: Sequence[WorkerFigures]) -> Iterator[Metric]:
    counter, gauge = CounterMetricFamily, GaugeMetricFamily
    requests = traffic.requests.copy().items()
    yield _family(counter, "requests", "Requests ended", ("model", "placed_by", "status"), requests)
    retries = (((model,), traffic.retries[model]) for model in fleet.models)
    yield _family(counter, "retries", "Requests sent again, to another engine", ("model",), retries)
    yield _family(gauge, "open_requests", "Requests being relayed", (), [((), traffic.open_requests)])
    engines = (((name,), engine.is_up) for name, engine in fleet.engines.items())
    yield _family(gauge, "engine_up", "Whether the engine answers", ("engine",), engines)
    renderers = (
        ((name,), model.renderer is not None and model.renderer.problem is None)
        for name, model in fleet.models.items()
    )
    yield _family(
        gauge, "renders_locally", "Whether prompts are rendered without an engine", ("model",), renderers
    )
    yield _first_tokens(traffic)

    labels = ("model", "worker")
    for key, (name, meaning) in _WORKER_COUNTERS.items():
        totals = (((each.model, each.worker.name), each.totals[key]) for each in workers)
        yield _family(counter, f"worker_{name}", meaning, labels, totals)
    followed = (((each.model, each.worker.name), each.worker.events == "followed") for each in workers)
    yield _family(gauge, "worker_followed", "Whether the worker's KV events arrive", labels, followed)


def _family(
    kind: type[CounterMetricFamily | GaugeMetricFamily],
    name: str,
    meaning: str,
    labels: Sequence[str],
    samples: Iterable[tuple[Sequence[object], float]],
) -> Metric:
    family = kind(_PREFIX + name, meaning, labels=labels)
    for values, value in samples:
        family.add_metric([str(each) for each in values], float(value))
    return family


def _first_tokens(traffic: Traffic) -> Metric:
    meaning = "Time from a streamed request's arrival to its first token"
    family = HistogramMetricFamily(_PREFIX + "first_token_seconds", meaning, labels=["model"])
    bounds = [*map(str, FIRST_TOKEN_BOUNDS), "+Inf"]
    for model, counts in traffic.first_tokens.copy().items():
        buckets = list(zip(bounds, accumulate(counts), strict=True))
        family.add_metric([model], buckets, traffic.first_token_secs[model])
    return family
