"""Request traces in Mooncake's format: one JSON object a line."""

import itertools
import os
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from kvconductor.errors import InvalidInputError, describe_faults

BLOCK_TOKENS = 512


class Request(BaseModel):
    model_config = ConfigDict(frozen=True)

    timestamp: float = Field(allow_inf_nan=False)
    """Milliseconds."""
    input_length: int = Field(ge=1)
    output_length: int = Field(ge=0)
    hash_ids: list[int]
    """One for every 512 tokens, a last partial block included."""

    @model_validator(mode="after")
    def _ids_cover_the_prompt(self) -> Self:
        whole = self.input_length // BLOCK_TOKENS
        if len(self.hash_ids) not in (whole, whole + 1):
            raise ValueError(f"hash_ids: expected one id per {BLOCK_TOKENS} tokens, got {len(self.hash_ids)}")
        return self


def read_trace(path: str | os.PathLike[str]) -> list[Request]:
    """In order of arrival, with ids renumbered so that each names a block and its whole prefix."""
    requests = []
    ids: dict[tuple[int, int], int] = {}
    lines = Path(path).read_text(encoding="utf-8-sig", errors="replace").split("\n")
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            request = Request.model_validate_json(line)
        except ValidationError as error:
            raise InvalidInputError(f"{path}, line {number}: {describe_faults(error.errors())}") from None
        chain = itertools.accumulate(
            request.hash_ids, lambda parent, own: ids.setdefault((parent, own), len(ids) + 1), initial=0
        )
        requests.append(request.model_copy(update={"hash_ids": list(chain)[1:]}))
    if not requests:
        raise InvalidInputError(f"{path} holds no requests")
    return sorted(requests, key=attrgetter("timestamp"))


def without_reuse(trace: Sequence[Request]) -> list[Request]:
    """The same arrivals and lengths, but no two requests share a block."""
    fresh = itertools.count(1)
    return [
        request.model_copy(update={"hash_ids": [next(fresh) for _ in request.hash_ids]}) for request in trace
    ]
