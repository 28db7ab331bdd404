"""Steps in rounds, each of which ends in a marker that shows when an index has applied all of it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from .fleet import Answer, Clear, Fleet, Step, Store
from .prompts import Prompt, marker_prompt
from .wire import Message, Wire


@dataclass(frozen=True)
class Round:
    batches: list[list[Step]]
    marker: Prompt
    applied: Answer  # to a query for the marker

    @property
    def blocks(self) -> int:
        """Stored on any tier, markers included."""
        return sum(s.last - s.first for batch in self.batches for s in batch if isinstance(s, Store))

    def messages(self, wire: Wire) -> list[Message]:
        return [message for batch in self.batches for message in wire.messages(batch)]


class Rounds:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._count = 0
        self._markers: dict[int, list[int]] = {}  # the one that each worker holds, evicted by its next

    def split(self, steps: Iterable[Step], size: int) -> Iterator[Round]:
        """Rounds of about `size` bytes."""
        bytes_per_block = 3 * self._fleet.block_size + 80
        pending: list[Step] = []
        blocks = 0
        for step in steps:
            pending.append(step)
            blocks += step.last - step.first if isinstance(step, Store) else 0
            if blocks * bytes_per_block >= size:
                yield self.whole(pending)
                pending, blocks = [], 0
        if pending:
            yield self.whole(pending)

    def whole(self, steps: Iterable[Step]) -> Round:
        """The marker rides in each worker's last batch: a device block, then one on CPU if that is in use."""
        fleet = self._fleet
        self._count += 1
        # A placeholder cannot place a block, and comes on the device's stream anyway.
        blocks = 2 if fleet.offload and not fleet.placeholders else 1
        marker = marker_prompt(self._count, fleet.block_size * blocks + fleet.lookahead)
        hashes = fleet.hashes(marker, marker.length)
        batches = [[step] for step in steps]
        self._markers.update((batch[0].worker, []) for batch in batches if isinstance(batch[0], Clear))
        last_batches = {batch[0].worker: batch for batch in batches}
        for worker, batch in last_batches.items():
            batch.append(
                Store(worker, marker, hashes, 0, 1, self._markers.get(worker, ()), lookahead=fleet.lookahead)
            )
            self._markers[worker] = hashes[:1]
            if blocks == 2:
                batch.append(Store(worker, marker, hashes, 1, 2, tier="cpu", lookahead=fleet.lookahead))
        return Round(batches, marker, dict.fromkeys(last_batches, fleet.block_size * blocks))
