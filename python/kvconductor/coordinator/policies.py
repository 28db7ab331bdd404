"""Routing policies. Each scores every worker, and the lowest score wins. The core has the built-in ones."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from kvconductor._core import Formula, Load
from kvconductor.config.models import AffinityConfig
from kvconductor.errors import InvalidInputError

type Score = Callable[[int, Sequence[int], Sequence[Load]], Sequence[float]]
"""(prompt tokens, each worker's credited hit tokens, each worker's load) to each worker's score.

Workers come in the order in which they were last chosen, longest ago first, which is how ties are broken.
"""


class Policy(NamedTuple):
    score: Score
    credits: tuple[float, float, float] = (1.0, 0.75, 0.25)
    """What a token on the device, on CPU and on disk counts for in a hit."""


balanced = Formula("balanced")
product = Formula("product")
dynamo = Formula("dynamo")
least_loaded = Formula("least_loaded")
round_robin = Formula("round_robin")


def affinity(config: AffinityConfig) -> Policy:
    """MindIE-Motor's `kv_cache_affinity`, in the mode and with the weights of `config`."""
    return Policy(Formula({"affinity": config.model_dump()}), (config.w_npu, config.w_cpu, config.w_disk))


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
