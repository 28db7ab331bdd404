"""Hands the batches of a round to the core in one call."""

from collections.abc import Callable
from typing import Protocol

from kvconductor._core import Index
from kvconductor.streams.notices import Notices


class Source(Protocol):
    number: int
    due: list[bytes]

    def on_reason(self, reason: str) -> None: ...

    def on_applied(self) -> None:
        """The core has everything that was due."""


class Intake:
    def __init__(self, index: Index, on_state_change: Callable[[], None]) -> None:
        self.on_state_change = on_state_change
        self.index = index
        self.notices = Notices()
        self.changed: dict[int, Source] = {}  # by number

    def end_round(self) -> None:
        if not self.changed:
            return
        try:
            self.ingest()
            for source in self.changed.values():
                source.on_applied()
        finally:
            self.changed.clear()

    def ingest(self) -> None:
        batches = [(number, payload) for number, source in self.changed.items() for payload in source.due]
        if not batches:
            return
        for source in self.changed.values():
            source.due.clear()
        try:
            reasons = self.index.ingest(batches)
        except BaseException:
            for number in self.changed:
                self.index.mark(number, "gap")
            raise
        for number, reason in reasons:
            self.changed[number].on_reason(reason)
