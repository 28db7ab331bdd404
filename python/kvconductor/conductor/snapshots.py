"""What a snapshot holds beside the index, and the directory that keeps the latest one."""

import fcntl
import logging
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kvconductor._common.registration import Registration, Tier
from kvconductor._core import SnapshotError
from kvconductor.errors import InvalidInputError, describe_faults

_log = logging.getLogger(__name__)


class SavedStream(BaseModel):
    model_config = ConfigDict(populate_by_name=True)

    number: int = Field(validation_alias="feed", serialization_alias="feed")  # in the index
    url: str
    tier: Tier
    last_seq: int | None
    last_sha256: str  # of that batch's payload
    proven: bool  # connected to the publisher of `last_seq` when it was saved


class SavedMember(BaseModel):
    member: int
    registration: Registration
    implicit: bool  # made by `POST /events`
    streams: list[SavedStream]


class SavedMembers(BaseModel):
    """The attachment of a snapshot, as JSON with the field names of `/register`.

    It is part of the stored format. A reader ignores keys that it does not know, so a new key needs a
    default, and any other change a new format number in the core.
    """

    members: list[SavedMember]

    def encode(self) -> bytes:
        return self.model_dump_json(by_alias=True).encode()

    @classmethod
    def decode(cls, attachment: bytes) -> Self:
        try:
            return cls.model_validate_json(attachment)
        except ValidationError as error:
            raise SnapshotError(
                f"its registrations are unreadable: {describe_faults(error.errors())}"
            ) from None


class StateDirectory:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._snapshot = path / "snapshot.kvc"
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = (path / "lock").open("w")
        except OSError as error:
            raise InvalidInputError(f"state_dir: cannot use {path}: {error.strerror}") from None
        try:
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            self._lock.close()
            raise InvalidInputError(f"state_dir: another conductor is using {path}") from None

    def close(self) -> None:
        self._lock.close()

    def load(self, restore: Callable[[bytes], None]) -> bool:
        """Says whether there was a snapshot that `restore` took. One that it refuses is set aside."""
        try:
            snapshot = self._snapshot.read_bytes()
        except FileNotFoundError:
            return False
        except OSError as error:
            raise InvalidInputError(f"state_dir: cannot read {self._snapshot}: {error.strerror}") from None
        try:
            restore(snapshot)
        except SnapshotError as error:
            aside = self._snapshot.rename(f"{self._snapshot}.set-aside-{time.time_ns()}")
            _log.error("the snapshot cannot be used (%s); it is set aside as %s", error, aside)
            return False
        _log.info("restored %s", self._snapshot)
        return True

    def save(self, snapshot: bytes) -> None:
        """A crash at any moment leaves the last snapshot or this one."""
        unfinished = self._snapshot.with_suffix(".unfinished")
        try:
            with open(unfinished, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(snapshot)
                file.flush()
                os.fsync(file)
            unfinished.replace(self._snapshot)
            directory = os.open(self._path, os.O_RDONLY)
            try:
                os.fsync(directory)
            finally:
                os.close(directory)
        except OSError as error:
            _log.error("cannot save a snapshot in %s: %s", self._path, error.strerror)
            if unfinished.is_file():
                unfinished.unlink()
