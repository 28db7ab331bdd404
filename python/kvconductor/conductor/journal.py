"""What has changed since the last snapshot, in the files `journal-1`, `journal-2` and so on.

A line is `CHECKSUM KIND JSON`, where the checksum is the CRC-32 of `KIND JSON` in eight hex digits. An empty
file `journal-N.incomplete` says that something was applied and is not in `journal-N`.
"""

import os
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from pydantic import ValidationError

from kvconductor.conductor.changes import Change, EtcdVersion, Registered, Unregistered
from kvconductor.conductor.directory import open_privately, sync_names

type Entry = Change | bytes  # bytes are a body of `POST /events`

_TYPES: dict[bytes, type[Registered | Unregistered | EtcdVersion]] = {
    b"register": Registered,
    b"unregister": Unregistered,
    b"etcd": EtcdVersion,
}
_KINDS = {kind_type: kind for kind, kind_type in _TYPES.items()}
_FILE_NAME = re.compile(r"journal-([0-9]+)(\.incomplete)?")


class Journal:
    """For one thread at a time. Its methods raise OSError."""

    def __init__(self, directory: Path) -> None:
        self.number = 1  # of the file that is being written, which is made by its first entry
        self.size = 0
        self.incomplete = False
        self._directory = directory
        self._descriptor: int | None = None

    def resume(self, first: int) -> list[Path]:
        """Returns the files from that number on, oldest first. New entries go to a later one."""
        files = [(number, path) for number, path in self._files() if number >= first]
        self.number = max(first, 1, *(number + 1 for number, _ in files))
        return [path for _, path in files]

    def append(self, entries: Iterable[Entry]) -> None:
        """All or none. They survive this process at once, and a loss of power after `sync`."""
        if self._descriptor is None:
            self._descriptor = open_privately(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        if not self.size:
            sync_names(self._directory)
        lines = b"".join(map(_line, entries))
        try:
            unwritten = memoryview(lines)
            while unwritten:
                unwritten = unwritten[os.write(self._descriptor, unwritten) :]
        except OSError:
            self.cut_back_to(self.size)
            raise
        self.size += len(lines)

    def sync(self) -> None:
        if self._descriptor is not None:
            os.fdatasync(self._descriptor)

    def duplicate_descriptor(self) -> int:
        """For a caller who syncs after other threads have been let in, and then closes it."""
        assert self._descriptor is not None
        return os.dup(self._descriptor)

    def cut_back_to(self, size: int) -> None:
        """Takes the latest entries back."""
        if self._descriptor is None:
            return
        try:
            os.ftruncate(self._descriptor, size)
        except OSError:
            self.start_next_file()  # or the next entry would be joined to half a line
            raise
        self.size = size
        self.sync()

    def mark_incomplete(self) -> None:
        """An empty file needs no block, so this works on a full disk."""
        if not self.incomplete:
            self._path.with_suffix(".incomplete").touch(0o600)
            sync_names(self._directory)
            self.incomplete = True

    def start_next_file(self) -> int:
        """Returns its number."""
        if self.size or self.incomplete or self._descriptor is not None:
            self.close()
            self.number, self.size, self.incomplete = self.number + 1, 0, False
        return self.number

    def delete_before(self, first: int) -> None:
        """Another thread may be appending meanwhile."""
        for number, path in self._files():
            if number < first:
                path.unlink()

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    @property
    def _path(self) -> Path:
        return self._directory / f"journal-{self.number}"

    def _files(self) -> list[tuple[int, Path]]:
        names = ((_FILE_NAME.fullmatch(path.name), path) for path in self._directory.iterdir())
        return sorted((int(name[1]), path) for name, path in names if name)


def read(path: Path) -> Iterator[Entry | None]:
    """None stands for a damaged line. A last line without its end was never acknowledged, and is left out."""
    with path.open("rb") as lines:
        for line in lines:
            if line.endswith(b"\n"):
                yield _entry(line[:-1])


def _line(entry: Entry) -> bytes:
    if isinstance(entry, bytes):
        text = b"events " + entry.replace(b"\n", b" ")  # in JSON a line break can only be white space
    else:
        text = _KINDS[type(entry)] + b" " + entry.model_dump_json(by_alias=True, exclude_none=True).encode()
    return b"%08x %b\n" % (zlib.crc32(text), text)


def _entry(line: bytes) -> Entry | None:
    checksum, _, text = line.partition(b" ")
    if checksum != b"%08x" % zlib.crc32(text):
        return None
    kind, _, body = text.partition(b" ")
    try:
        return body if kind == b"events" else _TYPES[kind].model_validate_json(body)
    except KeyError, ValidationError:
        return None
