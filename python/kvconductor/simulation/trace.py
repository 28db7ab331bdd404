"""Request traces in the formats of Mooncake and Qwen-Bailian: one JSON object a line."""

import itertools
import os
from collections.abc import Iterable, Sequence
from operator import attrgetter
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kvconductor.errors import InvalidInputError, describe_faults

MOONCAKE_TOKENS_PER_ID = 512


class _Arrival(BaseModel):
    model_config = ConfigDict(frozen=True)

    timestamp: float = Field(allow_inf_nan=False)
    """In any unit, since a run stretches time to its load."""
    input_length: int = Field(ge=1)
    output_length: int = Field(ge=0)


class Request(_Arrival):
    hash_ids: list[int]
    """Each names a block and its whole prefix. The id of a last partial block may be left out."""
    tokens_per_id: int = MOONCAKE_TOKENS_PER_ID
    conversation: int | None = None

    @property
    def whole_blocks(self) -> list[int]:
        return self.hash_ids[: self.input_length // self.tokens_per_id]


class _Row(_Arrival):
    hash_ids: list[int]
    chat_id: int | str | None = None
    parent_chat_id: int | str | None = None

    def fitting_sizes(self) -> range:
        """The tokens per id at which there is an id for each whole block, and at most one more."""
        ids = len(self.hash_ids)
        largest = (self.input_length - 1) // (ids - 1) if ids > 1 else 2**32
        return range(self.input_length // (ids + 1) + 1, largest + 1)


def read_trace(path: str | os.PathLike[str], tokens_per_id: int | None = None) -> list[Request]:
    """In order of arrival. Unless it is given, the number of tokens per id is worked out from the lengths."""
    rows: list[_Row] = []
    sizes = range(1, 2**32) if tokens_per_id is None else range(tokens_per_id, tokens_per_id + 1)
    lines = Path(path).read_text(encoding="utf-8-sig", errors="replace").split("\n")
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = _Row.model_validate_json(line)
        except ValidationError as error:
            raise InvalidInputError(f"{path}, line {number}: {describe_faults(error.errors())}") from None
        fitting = row.fitting_sizes()
        if not (both := range(max(sizes.start, fitting.start), min(sizes.stop, fitting.stop))):
            expected = f"one id per {_likeliest(sizes)} tokens" if rows or tokens_per_id else "fewer ids"
            raise InvalidInputError(
                f"{path}, line {number}: hash_ids: expected {expected}, "
                f"got {len(row.hash_ids)} for {row.input_length} tokens"
            )
        sizes = both
        rows.append(row)
    if not rows:
        raise InvalidInputError(f"{path} holds no requests")
    return _requests(sorted(rows, key=attrgetter("timestamp")), _likeliest(sizes))


def without_reuse(trace: Sequence[Request]) -> list[Request]:
    """The same arrivals and lengths, but no two requests share a block."""
    fresh = itertools.count(1)
    return [
        request.model_copy(update={"hash_ids": [next(fresh) for _ in request.hash_ids]}) for request in trace
    ]


def _likeliest(sizes: range) -> int:
    """A few short prompts fit several sizes. Then it is Mooncake's, or else the roundest."""
    if MOONCAKE_TOKENS_PER_ID in sizes:
        return MOONCAKE_TOKENS_PER_ID
    return max(sizes[:4096], key=lambda size: size & -size)


def _requests(rows: Iterable[_Row], tokens_per_id: int) -> list[Request]:
    # Qwen-Bailian's ids hash each block alone, so they are renumbered to stand for the whole prefix.
    ids: dict[tuple[int, int], int] = {}
    conversations: dict[int | str | None, int] = {}
    requests = []
    for number, row in enumerate(rows):
        chain = itertools.accumulate(
            row.hash_ids, lambda parent, own: ids.setdefault((parent, own), len(ids) + 1), initial=0
        )
        if row.chat_id is not None:
            conversations.setdefault(row.chat_id, conversations.get(row.parent_chat_id, number))
        requests.append(
            Request(
                timestamp=row.timestamp,
                input_length=row.input_length,
                output_length=row.output_length,
                hash_ids=list(chain)[1:],
                tokens_per_id=tokens_per_id,
                conversation=conversations.get(row.chat_id),
            )
        )
    return requests
