"""Work that repeats on a thread of its own."""

import logging
import threading
from collections.abc import Callable

_log = logging.getLogger(__name__)


class Periodic:
    def __init__(self, name: str, interval_secs: float, work: Callable[[], None]) -> None:
        self._stopping = threading.Event()
        self._thread = threading.Thread(
            target=self._run, args=(interval_secs, work), name=f"kvconductor-{name}", daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _run(self, interval_secs: float, work: Callable[[], None]) -> None:
        while not self._stopping.wait(interval_secs):
            try:
                work()
            except BaseException:  # a panic in the core is no Exception
                _log.exception("%s failed, and will be tried again", self._thread.name)
