"""What the clients of one port may take, and how their requests are refused."""

import math
import time
from dataclasses import dataclass
from typing import Protocol

# httptools has no limit of its own. A packed query's media are in the request line, hence the size.
MAX_HEAD_BYTES = 1 << 20
MAX_HEADERS = 200
# Each connection may hold this much outside the budget, so that a full budget never stops a short query.
FREE_BYTES = 64 << 10
# A client that has kept us waiting for this long is slow, and gives way to others when memory is short.
_SLOW_SECS = 1


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """The first four are the settings of the same names."""

    max_connections: int
    max_body_bytes: int
    max_buffered_bytes: int
    client_timeout_secs: float
    # Above the 60 s of common load balancers, so that they close an idle connection before we do.
    keep_alive_secs: float = 75


class RefusalError(Exception):
    """A request that will not reach the application."""

    def __init__(self, status: int, message: str, limit: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.limit = limit  # the setting that it is for

    @property
    def headers(self) -> dict[str, str]:
        return {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}.get(self.status, {})


class LimitHits:
    """How often each limit has turned a client away. Any thread may read it."""

    def __init__(self) -> None:
        names = ("max_connections", "max_body_bytes", "max_buffered_bytes", "client_timeout_secs")
        self.counts = dict.fromkeys(names, 0)
        self._last_at = dict.fromkeys(names, -math.inf)

    def add(self, limit: str) -> None:
        self.counts[limit] += 1
        self._last_at[limit] = time.monotonic()

    def within(self, seconds: float) -> list[str]:
        return [limit for limit, last_at in self._last_at.items() if time.monotonic() - last_at < seconds]


class Holder(Protocol):
    """A connection, as the budget sees it."""

    since: float  # when it began to wait, by `time.monotonic`

    def waits_for_client(self) -> bool: ...
    def refuse(self, refusal: RefusalError) -> None: ...


class Budget:
    """The memory for requests that are not answered yet, and for replies that are not read yet."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._held: dict[Holder, int] = {}
        self._total = 0

    def hold(self, holder: Holder, size: int) -> None:
        """Sets how much `holder` has. Raises RefusalError if that is more than before, and does not fit."""
        before = self._held.pop(holder, 0)
        self._total -= before
        if size <= FREE_BYTES:
            return
        if size > before and not self._fits(size):
            self._make_room(size)
        self._held[holder] = size
        self._total += size

    def _fits(self, size: int) -> bool:
        return not self._held or self._total + size <= self.max_bytes

    def _make_room(self, size: int) -> None:
        """Slow and much larger holders give way, or a few stalled uploads would shut everyone else out."""
        message = f"busy: requests in flight fill max_buffered_bytes ({self.max_bytes}); try again"
        slow_before = time.monotonic() - _SLOW_SECS
        for other in sorted(self._held, key=lambda holder: holder.since):
            if other.waits_for_client() and (other.since < slow_before or self._held[other] > 2 * size):
                self.hold(other, 0)
                other.refuse(RefusalError(503, message, "max_buffered_bytes"))
                if self._fits(size):
                    return
        raise RefusalError(503, message, "max_buffered_bytes")
