"""The errors that `Conductor` and the clients raise."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from kvconductor._core import InvalidInputError, LimitExceededError, UnknownModelError

__all__ = [
    "InvalidInputError",
    "LimitExceededError",
    "NotRenderableError",
    "UnavailableError",
    "UnknownInstanceError",
    "UnknownModelError",
    "describe_faults",
]


class UnknownInstanceError(LookupError):
    """No instance of that id is registered."""

    http_status: ClassVar[int] = UnknownModelError.http_status


class UnavailableError(RuntimeError):
    """The conductor cannot do that now: it is closed or out of reach, or etcd is."""

    http_status: ClassVar[int] = 503


class NotRenderableError(RuntimeError):
    """The request may be sound, but only the engine can tell its token ids. The message says why."""


def describe_faults(faults: Iterable[Mapping[str, Any]]) -> str:
    """Words pydantic's `errors()` as "field: what is wrong", without the input, which may be a secret."""
    sentences = []
    for fault in faults:
        field = ".".join(str(part) for part in fault["loc"])
        message = fault["msg"].removeprefix("Value error, ")
        sentences.append(f"{field}: {message}" if field else message)
    return "; ".join(sentences)
