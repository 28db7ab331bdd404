"""Whether a conductor has caught up with the streams that it started with."""

import time

from kvconductor.conductor.members import Members
from kvconductor.streams.stream import Stream

_FIRST_CONNECTION_SECS = 3
# One engine's replay that never ends must not keep the whole conductor out of service.
_LONGEST_REPLAY_SECS = 60


class Readiness:
    """Once reached it stays: a later replay is no reason to take a conductor out of service."""

    def __init__(self, members: Members) -> None:
        self._members = members
        self._awaited: list[Stream] | None = None
        self._give_up_at = 0.0

    def start(self) -> None:
        """Says that restoring is over."""
        if self._awaited is None:
            self._give_up_at = time.monotonic() + _FIRST_CONNECTION_SECS
            self._awaited = [stream for member in self._members.all() for stream in member.streams]

    def reached(self) -> bool:
        if self._awaited is None:
            return False
        patient = time.monotonic() < self._give_up_at
        self._awaited = [
            stream
            for stream in self._awaited
            if stream.replay_url
            and not stream.ever_live
            and (patient or stream.state == "replaying")
            and stream.replay_seconds() < _LONGEST_REPLAY_SECS
        ]
        return not self._awaited
