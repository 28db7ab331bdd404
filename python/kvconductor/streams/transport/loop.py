"""The one thread that touches sockets, streams and the registry."""

import contextlib
import functools
import heapq
import itertools
import logging
import os
import select
import signal
import sys
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from kvconductor.errors import UnavailableError
from kvconductor.streams.transport.receive import Receiver

_log = logging.getLogger(__name__)

# Reads a bounded amount, and says whether more may be waiting.
type Reader = Callable[[], bool]

# A round holds the GIL, and a query may be waiting for it.
_SHORTEST_ROUND_SECS = 0.0002
# Waking up costs more than a small batch does, so batches that come closer together share a round.
_GATHER_MS = 2
# The core applies a round's bytes in one call, and the next round waits for it.
_ROUND_BYTES = 2 << 20
_PAUSE_AFTER_A_FAULT_SECS = 0.05


class Loop:
    """Works in rounds: readers take turns, timers fire, `end_round` is called, and then jobs run.

    Only `call`, `post` and `stop` are for other threads.

    A ZMQ descriptor signals once, and any call on its socket can use that signal up. So a reader stays in
    the queue until it has found its socket empty, and whoever touches a socket wakes its reader.
    """

    def __init__(self, receiver: Receiver, end_round: Callable[[], None]) -> None:
        self._receiver = receiver
        self._end_round = end_round
        self._epoll = select.epoll()
        self._readers: dict[int, Reader] = {}
        self._urgent: set[int] = set()
        self._queue: OrderedDict[int, None] = OrderedDict()
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._timer_numbers = itertools.count()
        self._jobs: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._jobs_lock = threading.Lock()
        self._stopping = False
        self._waited_secs: float | None = None
        self.doorbell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self.add_reader(self.doorbell, self._answer_doorbell)
        self._doorbell_alone = select.poll()
        self._doorbell_alone.register(self.doorbell, select.POLLIN)
        self._thread = threading.Thread(target=self._run, name="kvconductor-streams", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def call[T](self, job: Callable[[], T]) -> T:
        """Runs `job` between two rounds, when the core has every batch that was counted."""
        return self.post(job).result()

    def post[T](self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._jobs_lock:
            if self._stopping:
                raise UnavailableError("the conductor is closed")
            self._jobs.append((job, future))
            os.eventfd_write(self.doorbell, 1)
        return future

    def stop(self) -> None:
        """Jobs that were accepted still run."""
        with self._jobs_lock:
            self._stopping = True
            os.eventfd_write(self.doorbell, 1)
        self._thread.join()
        self._epoll.close()
        os.close(self.doorbell)

    def add_reader(self, descriptor: int, reader: Reader, *, urgent: bool = False) -> None:
        self._epoll.register(descriptor, select.EPOLLIN | select.EPOLLET)
        self._readers[descriptor] = reader
        if urgent:
            self._urgent.add(descriptor)
        self.wake(descriptor)

    def remove_reader(self, descriptor: int) -> None:
        self._epoll.unregister(descriptor)
        del self._readers[descriptor]
        self._urgent.discard(descriptor)
        self._queue.pop(descriptor, None)

    def wake(self, descriptor: int) -> None:
        self._queue[descriptor] = None
        if descriptor in self._urgent:
            self._queue.move_to_end(descriptor, last=False)

    def later(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._timer_numbers), action))

    def _answer_doorbell(self) -> bool:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self.doorbell)
        return False

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while self._jobs or not self._stopping:
            try:
                self._round()
            except BaseException:  # a panic in the core is no Exception
                _log.exception("the receiving thread met an unexpected fault, and goes on")
                self.later(_PAUSE_AFTER_A_FAULT_SECS, lambda: None)  # a round that finishes this one's work

    def _round(self) -> None:
        seconds = self._round_length()
        began, idle = time.monotonic(), not self._queue
        for descriptor, _ in self._epoll.poll(self._time_to_sleep()):
            self.wake(descriptor)
        woken = time.monotonic()
        backlog = self._give_turns(woken + seconds)
        while self._timers and self._timers[0][0] <= time.monotonic():
            heapq.heappop(self._timers)[2]()
        self._end_round()
        if idle and woken - began < _GATHER_MS / 1000 and not (backlog or self._queue or self._jobs):
            self._doorbell_alone.poll(_GATHER_MS)
        for _ in range(len(self._jobs)):
            self._run_job(*self._jobs.popleft())

    def _round_length(self) -> float:
        """Under a backlog, a round lasts as long as the one before had to wait for its turn to run.

        Beside a busy thread each round waits a switch interval for the GIL. Short ones would get too little
        done between those waits.
        """
        if not self._queue:
            self._waited_secs = None
            return _SHORTEST_ROUND_SECS
        before, self._waited_secs = self._waited_secs, time.monotonic() - time.thread_time()
        waited = 0 if before is None else self._waited_secs - before
        return max(min(waited, sys.getswitchinterval()), _SHORTEST_ROUND_SECS)

    def _time_to_sleep(self) -> float | None:
        if self._queue or self._jobs:
            return 0
        return max(self._timers[0][0] - time.monotonic(), 0) if self._timers else None

    def _give_turns(self, deadline: float) -> bool:
        """Says whether any reader had more than a turn's worth."""
        queue, readers, now = self._queue, self._readers, time.monotonic
        receiver, enough_bytes = self._receiver, self._receiver.received_bytes + _ROUND_BYTES
        backlog = False
        while queue:
            descriptor, _ = queue.popitem(last=False)
            try:
                has_more = readers[descriptor]()
            except BaseException:
                # Its socket may not be empty, and then it would never signal again.
                self.later(_PAUSE_AFTER_A_FAULT_SECS, functools.partial(self._wake_if_open, descriptor))
                raise
            if has_more and descriptor in readers:
                queue[descriptor] = None
                backlog = True
            if now() > deadline or receiver.received_bytes > enough_bytes:
                break
        return backlog

    def _wake_if_open(self, descriptor: int) -> None:
        if descriptor in self._readers:
            self.wake(descriptor)

    def _run_job[T](self, job: Callable[[], T], future: Future[T]) -> None:
        try:
            try:
                result = job()
            finally:
                self._end_round()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)
