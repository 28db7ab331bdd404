"""The load that a router has booked, and the leases that hold it."""

import concurrent.futures
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Literal, Self

from kvconductor._common.registration import WorkerKey
from kvconductor._core import Candidates, Matches
from kvconductor.coordinator.health import Health
from kvconductor.coordinator.replies import Frame, Reply
from kvconductor.coordinator.stats import RouterStats
from kvconductor.errors import InvalidInputError

type Extent = Literal["whole", "start", "none"]
"""How much of a request's prompt the router has seen."""


class Bookings:
    """What a router shares with its leases. All of it needs `lock`."""

    def __init__(
        self, candidates: Candidates, model: str, lease_secs: float, clock: Callable[[], float]
    ) -> None:
        self.lock = threading.RLock()
        self.clock = clock
        self.candidates = candidates
        self.health = Health(candidates, model)
        self.stats = RouterStats()
        self.lease_secs = lease_secs
        self.deadlines: OrderedDict[Lease, float] = OrderedDict()
        """The leases that are booked, soonest to expire first."""

    def catch_up(self) -> float:
        """Does what has fallen due, and returns the time."""
        now = self.clock()
        if now >= self.health.next_change:
            self.health.advance(now)
        while self.deadlines:
            lease = next(iter(self.deadlines))
            if self.deadlines[lease] > now:
                break
            lease._unbook()
            self.stats.expired_leases += 1
        return now


class Lease:
    """One request's booking on the worker chosen for it. Leaving its `with` block ends it."""

    worker: WorkerKey
    """(instance id, DP rank)."""
    matches: Matches | None
    """The conductor's whole answer, or None if it gave none."""
    confirmed_tokens: int
    """How much of the prompt the worker's events show it to hold."""
    predicted_tokens: int
    """The same, or more if a shared pool has more or the worker has just been sent that prefix."""
    cached_tokens: int | None = None
    """What the prefill node reported, once it has."""
    reported_prompt_tokens: int | None = None
    """The prompt's length by the prefill node's own count, once it has given one."""
    first_token_secs: float | None = None
    """From the choice to the frame that ended the prefill, once that has come."""

    _reply: Reply | None = None
    _decode_reply: Reply | None = None
    _is_counted = _is_released = _has_failed = False
    _failures_wiped = 0

    def __init__(
        self,
        bookings: Bookings,
        choice: tuple[WorkerKey, int, int, int, int],
        matches: Matches | None,
        prompt_tokens: int,
        extent: Extent,
        now: float,
    ) -> None:
        """Takes over a booking that `Candidates.choose` has made."""
        self.worker, self.confirmed_tokens, self.predicted_tokens, self._queued_tokens, self._ticket = choice
        self.matches = matches
        self._bookings = bookings
        self._prompt_tokens = prompt_tokens
        self._extent = extent
        self._began = now
        self._record = record = bookings.health.workers[self.worker]
        record.stats.requests += 1
        bookings.stats.requests += 1
        bookings.health.note_choice(record, self._ticket, now)
        bookings.deadlines[self] = now + bookings.lease_secs

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None or self.first_token_secs is not None or self._is_released:
            self.release()
        else:
            # Most cancellations, such as asyncio's and a closed generator's, are no Exception.
            is_cancelled = not issubclass(kind, Exception) or kind is concurrent.futures.CancelledError
            self.fail(blame=not is_cancelled)

    def __repr__(self) -> str:
        return f"<Lease on {self.worker}: {self.predicted_tokens} of {self._prompt_tokens} tokens predicted>"

    def observe(self, frame: Frame, *, node: Literal["prefill", "decode"] = "prefill") -> None:
        """Takes each frame of the reply. Every one renews the lease, and the first output ends the prefill.

        The first cached-token count from the prefill node is the request's. Pass `node="decode"` for frames
        from a separate decode node, which counts what was transferred to it as cached.
        """
        bookings = self._bookings
        with bookings.lock:
            now = bookings.clock()
            if node == "prefill":
                reply = self._reply = self._reply or Reply()
            elif node == "decode":
                reply = self._decode_reply = self._decode_reply or Reply()
            else:
                raise InvalidInputError(f"node: expected 'prefill' or 'decode', got {node!r}")
            if not self._is_released:
                if bookings.deadlines.pop(self, None) is None:  # It had expired, but the request lives.
                    bookings.candidates.book(self.worker, 1, self._prompt_tokens, self._queued_tokens, now)
                bookings.deadlines[self] = now + bookings.lease_secs
            if reply.read(frame):
                if reply.has_output and self.first_token_secs is None:
                    self._end_prefill(now)
                self._take_counts()

    def release(self) -> None:
        """Ends the booking. Doing so twice changes nothing."""
        with self._bookings.lock:
            if not self._is_released:
                self._end()
                if self._record.failures_in_a_row and self.first_token_secs is None:
                    self._note_success()

    def fail(self, *, blame: bool = True) -> None:
        """Ends the booking of a request that failed, whose prompt then counts as cached nowhere.

        A worker that keeps failing is left out for a while. Pass `blame=False` if the request was at fault.
        """
        bookings, record = self._bookings, self._record
        with bookings.lock:
            if self._has_failed:
                return
            self._has_failed = True
            self._end()
            bookings.candidates.withdraw(self._ticket)
            if blame:
                record.stats.failures += 1
                bookings.stats.failures += 1
                bookings.health.note_failure(
                    record, self._ticket, bookings.clock(), earlier_failures=self._failures_wiped
                )

    def _end(self) -> None:
        self._is_released = True
        self._unbook()
        if self.cached_tokens is not None:
            self._take_counts()

    def _unbook(self) -> None:
        bookings = self._bookings
        if bookings.deadlines.pop(self, None) is not None:
            bookings.candidates.book(
                self.worker, -1, -self._prompt_tokens, -self._queued_tokens, bookings.clock()
            )

    def _end_prefill(self, now: float) -> None:
        self.first_token_secs = now - self._began
        for stats in (self._bookings.stats, self._record.stats):
            stats.first_tokens += 1
            stats.first_token_secs += self.first_token_secs
        if not self._is_released:
            self._bookings.candidates.end_prefill(self.worker, self._queued_tokens, now)
            self._queued_tokens = 0
            self._note_success()

    def _note_success(self) -> None:
        self._failures_wiped = self._record.failures_in_a_row
        self._bookings.health.note_success(self._record, self._ticket, self._bookings.clock())

    def _take_counts(self) -> None:
        if (reply := self._reply) is None or self._is_counted:
            return
        self.reported_prompt_tokens = reported = reply.prompt_tokens
        if reply.cached_tokens is None:
            return
        length = self._prompt_tokens
        if self._extent != "whole":
            length = reported or max(length, reply.cached_tokens)
        # Some engines add up the hits of all the choices of a request.
        self.cached_tokens = min(reply.cached_tokens, length, reported or length)
        self._is_counted = reply.is_settled or self._is_released
        if self._is_counted and self._extent != "none":
            for stats in (self._bookings.stats, self._record.stats):
                stats.add_report(length, self.predicted_tokens, self.cached_tokens)
