"""What the streams log, at a rate that no publisher can raise."""

import logging
import time
from collections.abc import Callable

_log = logging.getLogger("kvconductor.streams")

_WINDOW_SECS = 30
_LINES_PER_WINDOW = 50


class Notices:
    """One line for each stream and subject in a window, and a bounded number in all."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._window_end = 0.0
        self._said: set[tuple[str, str]] = set()

    def say(self, level: int, stream: str, subject: str) -> None:
        if (now := self._clock()) >= self._window_end:
            self._window_end = now + _WINDOW_SECS
            self._said.clear()
        if (stream, subject) in self._said or len(self._said) >= _LINES_PER_WINDOW:
            return
        self._said.add((stream, subject))
        _log.log(level, "%s: %s", stream, subject)
        if len(self._said) == _LINES_PER_WINDOW:
            _log.warning("no more lines about streams for up to %d s; /streams has the counts", _WINDOW_SECS)
