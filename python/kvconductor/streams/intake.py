"""Hands the batches of a round to the core in one call."""

import itertools
import threading
from collections import Counter
from collections.abc import Callable
from typing import Protocol

from kvconductor._core import Index
from kvconductor.streams.notices import Notices
from kvconductor.streams.ordering import Ordering


class Source(Protocol):
    number: int
    ordering: Ordering

    def on_reason(self, reason: str) -> None:
        """The core has something to say about one of its batches."""

    def on_replay_applied(self, events: int, skipped: Counter[str]) -> None: ...

    def on_applied(self) -> None:
        """The core has everything that was due."""


class Intake:
    def __init__(self, index: Index, on_state_change: Callable[[], None]) -> None:
        self.index = index
        self.on_state_change = on_state_change  # for a stream to call
        self.notices = Notices()
        self.counting = threading.Lock()  # held while the core has counted a replay that its stream has not
        self.changed: dict[int, Source] = {}  # the streams that something happened to in this round

    def end_round(self) -> None:
        if not self.changed:
            return
        try:
            self.ingest()
        finally:
            while self.changed:
                self.changed.popitem()[1].on_applied()

    def ingest(self) -> None:
        """Applies all that is due. If that fails, each stream that may have lost something has a gap."""
        batches: list[tuple[int, bytes]] = []
        try:
            for number, source in self.changed.items():
                ordering = source.ordering
                if ordering.due_by_replay:
                    with self.counting:
                        self._apply_by_origin(source)
                else:
                    batches += [(number, payload) for payload in ordering.due]
                ordering.due.clear()
            self._apply(batches)
        except BaseException:
            for number, source in self.changed.items():
                source.ordering.due.clear()
                source.ordering.due_by_replay.clear()
                self.index.mark(number, "gap")
            raise

    def _apply(self, batches: list[tuple[int, bytes]]) -> None:
        if batches:
            for number, reason in self.index.ingest(batches):
                self.changed[number].on_reason(reason)

    def _apply_by_origin(self, source: Source) -> None:
        """The core counts events by stream, so a replay's share is the rise while its batches apply."""
        due, by_replay = source.ordering.due, source.ordering.due_by_replay
        for is_replayed, places in itertools.groupby(range(len(due)), by_replay.__contains__):
            events_before, skipped_before = self._counts(source)
            self._apply([(source.number, due[place]) for place in places])
            if is_replayed:
                events, skipped = self._counts(source)
                source.on_replay_applied(events - events_before, skipped - skipped_before)
        by_replay.clear()

    def _counts(self, source: Source) -> tuple[int, Counter[str]]:
        status = self.index.stream_status(source.number)
        if status is None:
            return 0, Counter()
        return status["engine_events"] + status["pool_events"], Counter(status["skipped"])
