"""Routing policies. Each scores every worker, and the lowest score wins."""

import heapq
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

from kvconductor.config.models import AffinityConfig
from kvconductor.errors import InvalidInputError

# With every worker idle any score follows the smallest overlap, so a shared header would starve the rest.
_SMALLEST_USEFUL_SHARE = 0.1
# Computing a token again also delays whoever queues behind it, and evicts what someone else would have hit.
_RECOMPUTE_WEIGHT = 3
# A token in flight costs a little too, or every request for a fully cached prompt would go to one worker.
_ACTIVE_WEIGHT = 1 / 32
# So many requests in flight double a worker's cost, which keeps decoding workers balanced.
_CROWD = 16


@dataclass(slots=True)
class Load:
    """What a router has booked on one worker."""

    requests: int = 0
    """Leases that are open."""
    active_tokens: int = 0
    """Their prompt tokens."""
    queued_tokens: int = 0
    """The uncached prompt tokens of those that have not had their first frame."""


Score: TypeAlias = Callable[[int, Sequence[int], Sequence[Load]], Sequence[float]]
"""(prompt tokens, each worker's credited hit tokens, each worker's load) to each worker's score.

Workers come in the order in which they were last chosen, longest ago first, which is how ties are broken.
"""


class Policy(NamedTuple):
    score: Score
    credits: tuple[float, float, float] = (1.0, 0.75, 0.25)
    """What a token on the device, on CPU and on disk counts for in a hit."""


def balanced(prompt: int, hits: Sequence[int], loads: Sequence[Load]) -> list[float]:
    """The default: the wait for the first token, with recomputation weighed up and crowding charged."""
    return [
        (load.queued_tokens + _RECOMPUTE_WEIGHT * (prompt - hit) + _ACTIVE_WEIGHT * load.active_tokens)
        * (_CROWD + load.requests)
        for hit, load in zip(_above(_SMALLEST_USEFUL_SHARE, prompt, hits), loads, strict=True)
    ]


def product(prompt: int, hits: Sequence[int], loads: Sequence[Load]) -> list[float]:
    """Prefill tokens, queued ones included, times batch size."""
    return [
        (load.queued_tokens + max(1, prompt - hit)) * (load.requests + 1)
        for hit, load in zip(_above(_SMALLEST_USEFUL_SHARE, prompt, hits), loads, strict=True)
    ]


def dynamo(prompt: int, hits: Sequence[int], loads: Sequence[Load]) -> list[float]:
    """Dynamo's sum: queued and new prefill tokens, plus the tokens of the requests in flight."""
    return [
        load.queued_tokens + prompt - hit + load.active_tokens for hit, load in zip(hits, loads, strict=True)
    ]


def least_loaded(prompt: int, hits: Sequence[int], loads: Sequence[Load]) -> list[float]:
    return [load.active_tokens for load in loads]


def round_robin(prompt: int, hits: Sequence[int], loads: Sequence[Load]) -> list[float]:
    return [0] * len(loads)


def affinity(config: AffinityConfig) -> Policy:
    """MindIE-Motor's `kv_cache_affinity`, in the mode and with the weights of `config`."""
    scale, credit, load_weight = config.prefill_load_scale, config.overlap_credit, config.load_weight

    def unified(prompt: int, hits: Sequence[int], loads: Sequence[Load]) -> list[float]:
        return [
            scale * max(0, prompt - credit * hit) + load_weight * load.active_tokens
            for hit, load in zip(hits, loads, strict=True)
        ]

    def load_gated(prompt: int, hits: Sequence[int], loads: Sequence[Load]) -> list[float]:
        tokens = [load.active_tokens for load in loads]
        lightest = heapq.nsmallest(config.load_gate_topn or 2, range(len(loads)), key=tokens.__getitem__)
        scores = [math.inf] * len(loads)
        scores[max(lightest, key=hits.__getitem__)] = 0
        return scores

    def score(prompt: int, hits: Sequence[int], loads: Sequence[Load]) -> list[float]:
        best = min(max(hits), prompt)
        if config.hit_rate_threshold and best <= config.hit_rate_threshold * prompt:
            return least_loaded(prompt, hits, loads)
        if best == prompt:  # Weights above one can credit more than there is.
            hits = [min(hit, prompt) for hit in hits]
        return (unified if config.mode == "unified" else load_gated)(prompt, hits, loads)

    return Policy(score, (config.w_npu, config.w_cpu, config.w_disk))


def _above(share: float, prompt: int, hits: Sequence[int]) -> Sequence[int]:
    return hits if max(hits) > share * prompt else [0] * len(hits)


DEFAULT = "balanced"
BY_NAME: Mapping[str, Policy] = MappingProxyType(
    {
        DEFAULT: Policy(balanced),
        "unified": affinity(AffinityConfig(mode="unified")),
        "load_gated": affinity(AffinityConfig(mode="load_gated")),
        "dynamo": Policy(dynamo),
        "product": Policy(product),
        "least_loaded": Policy(least_loaded),
        "round_robin": Policy(round_robin),
    }
)


def resolve(policy: str | Policy | Score) -> Policy:
    if not isinstance(policy, str):
        return policy if isinstance(policy, Policy) else Policy(policy)
    if policy not in BY_NAME:
        raise InvalidInputError(f"policy: expected one of {', '.join(BY_NAME)}, got {policy!r}")
    return BY_NAME[policy]
