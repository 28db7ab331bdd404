"""What the kernel knows about a process, and objects that live in a process of their own."""

import operator
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing import get_context
from multiprocessing.managers import BaseManager
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch


class Process:
    def __init__(self, pid: int) -> None:
        self._folder = Path(f"/proc/{pid}")
        self._clock = ~pid << 3 | 2  # what clock_getcpuclockid returns

    def cpu_ns(self) -> int:
        """User and system time of all threads. Exact only for those that are not running just now."""
        return time.clock_gettime_ns(self._clock)

    def resident_bytes(self) -> int:
        return self._status_bytes("VmRSS")

    def peak_bytes(self) -> int:
        return self._status_bytes("VmHWM")

    def reset_peak(self) -> None:
        (self._folder / "clear_refs").write_text("5")

    def wait_until_idle(self) -> None:
        while True:
            before = self.cpu_ns()
            time.sleep(0.002)
            if self.cpu_ns() - before < 100_000 and not self._runnable():
                return

    def _runnable(self) -> bool:
        for thread in (self._folder / "task").iterdir():
            with suppress(FileNotFoundError, ProcessLookupError):  # it has ended
                if b") R " in (thread / "stat").read_bytes():
                    return True
        return False

    def _status_bytes(self, key: str) -> int:
        return int((self._folder / "status").read_text().partition(f"{key}:")[2].split()[0]) * 1024


class _Manager(BaseManager):
    pass


_Manager.register("create", operator.call)


def in_child[T](stack: ExitStack, factory: Callable[[], T], checkout: Path | None = None) -> T:
    """A proxy for the public methods of `factory()`, made in a new interpreter that ends with the stack.

    That interpreter imports kvconductor from `checkout`, if one is given.
    """
    # A spawned child starts with its parent's path.
    with patch.object(sys, "path", [str(checkout / "python"), *sys.path] if checkout else sys.path):
        manager = stack.enter_context(_Manager(ctx=get_context("spawn")))
    return cast(T, cast(Any, manager).create(factory))
