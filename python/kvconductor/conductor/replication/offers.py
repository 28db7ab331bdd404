"""Whose index to go on with, when replicas have started apart. Two indexes cannot be merged."""

from typing import Self

from pydantic import BaseModel, ValidationError

from kvconductor._core import Index
from kvconductor.conductor.members import Members

type Span = tuple[float, float]  # in Unix time

_MOST_NAMED = 64  # an offer is written again at each change, so it stays small


class Offer(BaseModel):
    """What a ready replica tells the others about its index."""

    # When it was not following the streams: from its saved state, or from 0, to its start. A replica that
    # takes a peer's snapshot takes this too.
    missed: Span = (0, 0)
    least_blocks: int = 0  # rounded down to a power of two, so that it seldom changes
    # The instances that `POST /events` has fed since then. None stands for too many to name.
    fed: list[str] | None = []

    @classmethod
    def of(cls, index: Index, members: Members, missed: Span) -> Self:
        blocks = sum(sum(model["blocks"].values()) for model in index.model_status())
        fed = {each.registration.instance_id for each in members.all() if (each.fed_at or 0) > missed[1]}
        return cls(
            missed=missed,
            least_blocks=(1 << blocks.bit_length()) >> 1,
            fed=sorted(fed) if len(fed) <= _MOST_NAMED else None,
        )

    @classmethod
    def parse(cls, text: bytes) -> Self:
        try:
            return cls.model_validate_json(text)
        except ValidationError:
            return cls()

    def beats_saved_state(self, saved_at: float, saved_blocks: int) -> bool:
        """It does unless the peer was down when that state was saved, and came back with less."""
        since, until = self.missed
        has_as_much = since > 0 and saved_blocks < 2 * self.least_blocks
        return not saved_blocks or not since < saved_at < until or has_as_much

    def beats(self, own: Offer) -> bool:
        """Whether a running replica should give up its own index. Events fed to it would be lost."""
        return self.missed != own.missed and own.fed == [] and self.least_blocks > 2 * own.least_blocks
