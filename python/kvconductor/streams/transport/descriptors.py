"""Keeps enough file descriptors for the streams, and some for the rest of the process."""

import os
import resource

from kvconductor.errors import LimitExceededError

# A socket, its monitor, its connection and the heartbeats' connection.
PER_STREAM = 4
_PER_CONNECTION = 2
_MOST_SPARE = 2048


def spare() -> int:
    """How many are left to replays, HTTP connections and files."""
    return min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4, _MOST_SPARE)


def for_connections(max_streams: int) -> int:
    """How many HTTP connections may be open, without taking what streams, replays and snapshots need."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return max(hard - PER_STREAM * max_streams, spare()) - spare() // 2


def make_room(*, new_streams: int, streams: int, unconnected: int, open_descriptor: int) -> None:
    """Raises the soft limit if it is too low, and refuses if the hard one is."""
    taken = max(_lowest_free(open_descriptor) + _PER_CONNECTION * unconnected, PER_STREAM * streams)
    needed = taken + PER_STREAM * new_streams
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if needed + spare() > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    if needed + spare() > hard:
        raise LimitExceededError(
            f"no file descriptors are left for more than {streams} streams: each needs {PER_STREAM}, "
            f"and the limit (ulimit -n) is {hard}"
        )


def _lowest_free(open_descriptor: int) -> int:
    """All below it are taken. Counting /proc/self/fd instead would make registering a fleet quadratic."""
    try:
        lowest = os.dup(open_descriptor)
    except OSError:
        return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    os.close(lowest)
    return lowest
