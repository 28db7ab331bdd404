"""Shares the process's file descriptors out.

A quarter of the limit, and at most 2,048, is spare: no stream may take it. Half of that is for HTTP
connections, a quarter for replays, and the rest for files, etcd and the interpreter.
"""

import os
import resource

from kvconductor.errors import LimitExceededError

# A socket, its monitor, its connection and the heartbeats' connection.
PER_STREAM = 4
_PER_REPLAY = 2
_MOST_SPARE = 2048


def spare() -> int:
    return min(_hard_limit() // 4, _MOST_SPARE)


def most_replays() -> int:
    return max(spare() // 4 // _PER_REPLAY, 1)


def for_connections(max_streams: int) -> int:
    """How many HTTP connections may be open, without taking what streams, replays and snapshots need."""
    _raise_soft_limit()
    return max(_hard_limit() - PER_STREAM * max_streams, spare()) - spare() // 2


def make_room(*, streams: int, new_streams: int, open_descriptor: int) -> None:
    """Raises the soft limit if it is too low, and refuses if the hard one is.

    The streams' need is calculated and not measured, so a fleet that was accepted once fits again after a
    restart. What is measured only guards a host program that has used up the descriptors itself.
    """
    calculated = PER_STREAM * (streams + new_streams) + spare()
    measured = _lowest_free(open_descriptor) + PER_STREAM * new_streams
    if max(calculated, measured + spare()) > resource.getrlimit(resource.RLIMIT_NOFILE)[0]:
        _raise_soft_limit()
    if max(calculated, measured + spare() // 16) > _hard_limit():
        raise LimitExceededError(
            f"no file descriptors are left for more than {streams} streams: each needs {PER_STREAM}, "
            f"and the limit (ulimit -n) is {_hard_limit()}"
        )


def _hard_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[1]


def _raise_soft_limit() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (_hard_limit(), _hard_limit()))


def _lowest_free(open_descriptor: int) -> int:
    """All below it are taken. Counting /proc/self/fd instead would make registering a fleet quadratic."""
    try:
        lowest = os.dup(open_descriptor)
    except OSError:
        return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    os.close(lowest)
    return lowest
