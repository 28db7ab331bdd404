"""Prometheus's text format.

prometheus_client writes a count as `2.0`, which MindIE-Motor's checks do not take for `2`.
"""

import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvconductor._core import Histogram

type Labels = tuple[str, ...]

NAMESPACE = "kv_conductor"
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def label_set(names: Iterable[str], values: Iterable[str]) -> str:
    pairs = ",".join(f'{name}="{_escape(value)}"' for name, value in sorted(zip(names, values, strict=True)))
    return pairs and f"{{{pairs}}}"


def sample(name: str, labels: str, value: float) -> str:
    return f"{NAMESPACE}_{name}{labels} {+value}\n"  # the sign turns a bool into a number


def family(kind: str, name: str, meaning: str, samples: Iterable[str]) -> bytes:
    return (
        f"# HELP {NAMESPACE}_{name} {meaning}\n# TYPE {NAMESPACE}_{name} {kind}\n{''.join(samples)}".encode()
    )


def _scalars(kind: str, name: str, meaning: str, labels: Iterable[str], values: Mapping[Any, float]) -> bytes:
    samples = (sample(name, label_set(labels, key), value) for key, value in values.items())
    return family(kind, name, meaning, samples)


counter = functools.partial(_scalars, "counter")
gauge = functools.partial(_scalars, "gauge")


def histogram(name: str, meaning: str, labels: Labels, values: Mapping[Any, Histogram]) -> bytes:
    samples = []
    for key, each in values.items():
        bounds = [*(f"{bound:g}" for bound in each["bounds"]), "+Inf"]
        for bound, count in zip(bounds, itertools.accumulate(each["counts"]), strict=True):
            samples.append(sample(f"{name}_bucket", label_set((*labels, "le"), (*key, bound)), count))
        samples.append(sample(f"{name}_count", label_set(labels, key), sum(each["counts"])))
        samples.append(sample(f"{name}_sum", label_set(labels, key), each["sum"]))
    return family("histogram", name, meaning, samples)


def _escape(value: str) -> str:
    return value.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")
