"""The state directory: its lock and its snapshot."""

import contextlib
import fcntl
import os
import struct
import time
from pathlib import Path

from kvconductor.errors import InvalidInputError

_WHOLE_FILE_FOR_WRITING = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)  # a `struct flock`


class StateDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.snapshot = path / "snapshot.kvc"
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = (path / "lock").open("w")
        except OSError as error:
            raise InvalidInputError(f"state_dir: cannot use {path}: {error.strerror}") from None
        try:
            # This kind of lock belongs to the open file, so it holds against the same process too.
            fcntl.fcntl(self._lock, fcntl.F_OFD_SETLK, _WHOLE_FILE_FOR_WRITING)
        except OSError:
            self._lock.close()
            raise InvalidInputError(f"state_dir: another conductor is using {path}") from None

    def close(self) -> None:
        self._lock.close()

    def save(self, snapshot: bytes) -> None:
        """A crash at any moment leaves the last snapshot or this one."""
        unfinished = self.snapshot.with_suffix(".unfinished")
        try:
            with open(unfinished, "wb", opener=open_privately) as file:
                file.write(snapshot)
                file.flush()
                os.fsync(file)
            unfinished.replace(self.snapshot)
        except OSError:
            with contextlib.suppress(OSError):
                unfinished.unlink()
            raise
        sync_names(self.path)


def open_privately(path: str | Path, flags: int) -> int:
    return os.open(path, flags, 0o600)


def sync_names(directory: Path) -> None:
    """Makes a new or renamed file survive a loss of power."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def name_aside(damaged: Path) -> Path:
    return Path(f"{damaged}.set-aside-{time.time_ns()}")
