"""Work that repeats on a thread of its own."""

import logging
import threading
from collections.abc import Callable

_log = logging.getLogger(__name__)


class Periodic:
    """Calls `work` after each pause of `interval_secs`. A new value counts from the next pause."""

    def __init__(self, name: str, interval_secs: float, work: Callable[[], object]) -> None:
        self.interval_secs = interval_secs
        self._work = work
        self._woken = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name=f"kvconductor-{name}", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        """Ends the current pause, or skips the next one if the work is running."""
        self._woken.set()

    def stop(self) -> None:
        """Waits for work that is running. It may be called again."""
        self._stopping = True
        self.wake()
        self._thread.join()

    def _run(self) -> None:
        while True:
            self._woken.wait(self.interval_secs)
            self._woken.clear()
            if self._stopping:
                return
            try:
                self._work()
            except BaseException:  # a panic in the core is no Exception
                _log.exception("%s failed, and will be tried again", self._thread.name)
