"""The load that a router has booked, and the leases that hold it."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Literal, Self

from kvconductor._common.registration import WorkerKey
from kvconductor._core import Candidates, Matches
from kvconductor.coordinator.stats import RouterStats
from kvconductor.coordinator.usage import Frame, cached_tokens
from kvconductor.errors import InvalidInputError


class Ledger:
    """The candidates and their open leases, soonest to expire first. All of it needs `lock`."""

    def __init__(self, lease_secs: float, clock: Callable[[], float]) -> None:
        self.lock = threading.RLock()
        self.clock = clock
        self.stats = RouterStats()
        self.candidates = Candidates()
        self._lease_secs = lease_secs
        self._deadlines: OrderedDict[Lease, float] = OrderedDict()

    def open(self, lease: Lease) -> None:
        self._deadlines[lease] = self.clock() + self._lease_secs

    def renew(self, lease: Lease) -> None:
        if self.close(lease):
            self.open(lease)

    def close(self, lease: Lease) -> bool:
        """Whether it was still open."""
        return self._deadlines.pop(lease, None) is not None

    def expire(self, now: float) -> None:
        while self._deadlines:
            lease = next(iter(self._deadlines))
            if self._deadlines[lease] > now:
                break
            lease.release()
            self.stats.expired_leases += 1


class Lease:
    """One request's booking on the worker chosen for it. Leaving its `with` block releases it."""

    worker: WorkerKey
    """(instance id, DP rank)."""
    matches: Matches | None
    """The conductor's whole answer, or None if it gave none."""
    confirmed_tokens: int
    """How much of the prompt the worker's events show it to hold."""
    predicted_tokens: int
    """The same, or more if the worker has just been sent that prefix."""
    cached_tokens: int | None = None
    """What the prefill node reported, once it has."""

    def __init__(
        self,
        ledger: Ledger,
        worker: WorkerKey,
        matches: Matches | None,
        *,
        prompt_tokens: int,
        queued_tokens: int,
        remembered_tokens: int,
    ) -> None:
        match = None if matches is None else matches.get(worker)
        self.worker = worker
        self.matches = matches
        self.confirmed_tokens = 0 if match is None else match.matched_tokens
        self.predicted_tokens = max(self.confirmed_tokens, remembered_tokens)
        self._ledger = ledger
        self._prompt_tokens = prompt_tokens
        self._queued_tokens = queued_tokens
        ledger.candidates.book(worker, 1, prompt_tokens, queued_tokens)
        ledger.open(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __repr__(self) -> str:
        return f"<Lease on {self.worker}: {self.predicted_tokens} of {self._prompt_tokens} tokens predicted>"

    def observe(self, frame: Frame, *, node: Literal["prefill", "decode"] = "prefill") -> None:
        """Takes each frame of the response. The first ends the prefill, and every one renews the lease.

        The first cached-token count from the prefill node is the request's. Pass `node="decode"` for frames
        from a separate decode node, which counts what was transferred to it as cached.
        """
        if node not in ("prefill", "decode"):
            raise InvalidInputError(f"node: expected 'prefill' or 'decode', got {node!r}")
        count = cached_tokens(frame) if node == "prefill" and self.cached_tokens is None else None
        with self._ledger.lock:
            self._ledger.renew(self)
            self._leave_queue()
            if count is not None and self.cached_tokens is None:
                self.cached_tokens = count
                self._ledger.stats.add_report(self._prompt_tokens, self.predicted_tokens, count)

    def release(self) -> None:
        """Ends the booking. Doing so twice, or after it has expired, changes nothing."""
        with self._ledger.lock:
            if self._ledger.close(self):
                self._leave_queue()
                self._ledger.candidates.book(self.worker, -1, -self._prompt_tokens, 0)

    def _leave_queue(self) -> None:
        if self._queued_tokens:
            self._ledger.candidates.book(self.worker, 0, 0, -self._queued_tokens)
            self._queued_tokens = 0
