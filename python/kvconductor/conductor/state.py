"""Puts every change in one order, and keeps what was acknowledged in the state directory, if there is one."""

import contextlib
import logging
import os
import shutil
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from kvconductor._common.periodic import Periodic
from kvconductor._common.registration import Registration, WorkerKey
from kvconductor._core import Index, SnapshotError
from kvconductor.conductor import journal
from kvconductor.conductor.changes import Change, Registered, Stamps, Unregistered
from kvconductor.conductor.directory import StateDirectory, name_aside
from kvconductor.conductor.health import Health
from kvconductor.conductor.journal import Journal
from kvconductor.conductor.registry import Registry
from kvconductor.errors import InvalidInputError, UnavailableError, UnknownInstanceError
from kvconductor.settings import Settings

_log = logging.getLogger(__name__)

# A longer journal brings the next snapshot forward, which bounds the disk's use and the time to start.
_LONG_JOURNAL_BYTES = 64 << 20


class State:
    """Any thread may call it. The disk is written on the caller's thread, so no stream waits for it."""

    def __init__(self, settings: Settings, index: Index, registry: Registry) -> None:
        self.stamps = Stamps()
        self.loaded_from: float = 0  # when the files that it started with were last written
        self._settings = settings
        self._index = index
        self._registry = registry
        self._lock = (
            threading.Lock()
        )  # so that the journal has the changes in the order in which they applied
        self._directory = StateDirectory(settings.state_dir) if settings.state_dir else None
        self._journal = Journal(settings.state_dir) if settings.state_dir else None
        self._saver: Periodic | None = None
        self._save_is_due = False
        self._awaits_a_peer = False
        self._health = Health(
            saving_error=None,
            saving_failures=0,
            saved_at=None,
            set_aside=[],
            index_dropped=None,
            unstarted=[],
        )

    def health(self) -> Health:
        return self._health | {"unstarted": self._registry.unstarted()}

    def load(self) -> bool:
        """Says whether anything was saved. The streams must be standing by."""
        if not (self._directory and self._journal):
            return False
        try:
            first_file = self._load_snapshot(self._directory.snapshot)
            files = self._journal.resume(first_file or 0)
            self._load_journal(files)
        except OSError as error:
            raise InvalidInputError(f"state_dir: cannot read {error.filename}: {error.strerror}") from None
        return first_file is not None or bool(files)

    def start_saving(self) -> None:
        if self._directory:
            self._saver = Periodic("snapshots", self._settings.snapshot_interval_secs, self._save_or_log)
            if self._save_is_due:
                self._saver.wake()

    def stop_saving(self) -> None:
        """Saves once more, and raises UnavailableError if that fails."""
        if self._saver:
            self._saver.stop()
            self._save()

    def close(self) -> None:
        if self._directory and self._journal:
            self._journal.close()
            self._directory.close()

    def add(self, registration: Registration) -> None:
        with self._lock:
            self._registry.check(registration)
            is_saved = self._registry.has(registration) and not self._health["saving_error"]
            with (
                contextlib.nullcontext()
                if is_saved
                else self._written_first(Registered(registration=registration))
            ):
                self._registry.add(registration)

    def add_configured(self) -> None:
        """The registrations in the settings. A refusal ends the start, but a full disk does not."""
        for registration in self._settings.registrations:
            is_new = not self._registry.has(registration)
            self._registry.add(registration)
            if is_new:
                self.accept([Registered(registration=registration)])

    def remove(self, key: WorkerKey) -> None:
        with self._lock:
            self._registry.check_known(key[0])
            with self._written_first(Unregistered(instance_id=key[0], dp_rank=key[1])):
                self._registry.remove(key)

    def accept(self, changes: Sequence[Change]) -> bool:
        """Makes changes that etcd or the settings have decided. Says whether they could be saved too."""
        with self._lock:
            is_saved = True
            if self._journal and changes:
                try:
                    self._journal.append(changes)
                    self._journal.sync()
                except OSError as error:
                    is_saved = False
                    with contextlib.suppress(UnavailableError):
                        self._go_on_without_the_journal(error)
            for change in changes:
                self._apply(change)
            return is_saved

    def post_events(self, body: bytes) -> int:
        """They apply even if the disk is full: an index that missed a removal would report too much."""
        batch, unsynced = self._index.decode_events(body), None
        with self._lock:
            if self._awaits_a_peer:
                raise UnavailableError("this replica is taking another's snapshot")
            members = self._registry.members_to_feed(batch)
            if self._journal and not self._journal.incomplete:
                unsynced = self._append_events(self._journal, body)
            applied = self._index.apply_events(batch, members)
        if unsynced is not None:
            try:
                os.fdatasync(unsynced)  # outside the lock, so that requests share their waits for the disk
            except OSError as error:
                with self._lock:
                    self._go_on_without_the_journal(
                        error, "; the events have applied, and may be lost in a crash"
                    )
            finally:
                os.close(unsynced)
        return applied

    def retry_unstarted(self) -> None:
        if self._registry.unstarted():
            with self._lock:
                self._registry.retry_unstarted()

    def snapshot(self) -> bytes:
        with self._lock:
            return self._registry.snapshot(self.stamps)

    @contextlib.contextmanager
    def awaiting_a_peer(self) -> Iterator[None]:
        """Refuses events, since nothing would tell whether the peer's snapshot holds them too."""
        with self._lock:
            self._awaits_a_peer = True
        try:
            yield
        finally:
            self._awaits_a_peer = False

    def restore_from_a_peer(self, snapshot: bytes, asked_at: float) -> None:
        with self._lock:
            attachment, kept_blocks = self._registry.restore(snapshot, made_after=asked_at)
            self.stamps = attachment.stamps
            self._health["index_dropped"] = None
            if not kept_blocks:
                self._note_dropped(
                    "the peer's snapshot is of another identity mode, so the streams are replayed"
                )
            if self._journal:  # which goes on from our own snapshot, and not from this one
                with contextlib.suppress(OSError):
                    self._journal.mark_incomplete()
                self._save_soon()

    def _apply(self, change: Change) -> None:
        if isinstance(change, Registered):
            self._registry.add_or_keep(change.registration)
        elif isinstance(change, Unregistered):
            self._registry.remove(change.key)
        self.stamps.note(change)

    @contextlib.contextmanager
    def _written_first(self, change: Change) -> Iterator[None]:
        """Has the change on disk before the body makes it, and takes it back if the body refuses."""
        if self._journal is None:
            yield
            return
        size = self._journal.size
        try:
            try:
                self._journal.append([change])
                self._journal.sync()
            except OSError as error:
                raise UnavailableError(self._note_failure("the change", error)) from None
            yield
        except BaseException:
            try:
                if self._journal.size > size:
                    self._journal.cut_back_to(size)
            except OSError as error:
                why = self._note_failure("the change", error)
                raise UnavailableError(f"{why}; it may apply after a crash") from None
            raise

    def _append_events(self, journal: Journal, body: bytes) -> int | None:
        """Returns a descriptor to sync and close, unless they could not be written."""
        was_long = journal.size > _LONG_JOURNAL_BYTES
        try:
            journal.append([body])
            if journal.size > _LONG_JOURNAL_BYTES and not was_long:
                self._save_soon()
            return journal.duplicate_descriptor()
        except OSError as error:
            self._go_on_without_the_journal(error)
            return None

    def _go_on_without_the_journal(self, error: OSError, consequence: str = "") -> None:
        """Until the next snapshot, a crash drops the blocks that were fed over HTTP."""
        assert self._journal
        why = self._note_failure("the journal", error)
        try:
            self._journal.mark_incomplete()
        except OSError:
            raise UnavailableError(why + consequence) from None

    def _note_failure(self, what: str, error: OSError | MemoryError) -> str:
        cause = error.strerror if isinstance(error, OSError) else "out of memory"
        why = f"cannot save {what} in {self._settings.state_dir}: {cause}"
        if why != self._health["saving_error"]:
            _log.error("%s", why)
        self._health["saving_error"] = why
        self._health["saving_failures"] += 1
        return why

    def _note_dropped(self, why: str) -> None:
        _log.warning("blocks are dropped: %s", why)
        self._health["index_dropped"] = why

    def _save_soon(self) -> None:
        self._save_is_due = True
        if self._saver:
            self._saver.wake()

    def _save_or_log(self) -> None:
        with contextlib.suppress(UnavailableError):
            self._save()

    def _save(self) -> None:
        assert self._directory
        assert self._journal
        try:
            with self._lock:
                failures = self._health["saving_failures"]
                first_file = self._journal.start_next_file()
                snapshot = self._registry.snapshot(self.stamps, first_file)
            self._directory.save(snapshot)
            self._journal.delete_before(first_file)
        except (OSError, MemoryError) as error:
            with self._lock:
                raise UnavailableError(self._note_failure("a snapshot", error)) from None
        with self._lock:
            self._health["saved_at"] = time.time()
            if self._health["saving_failures"] == failures:
                self._health["saving_error"] = None

    def _load_snapshot(self, path: Path) -> int | None:
        """Returns the number of the first journal file that follows it, or None without a usable one."""
        try:
            attachment, kept_blocks = self._registry.restore(path.read_bytes())
        except FileNotFoundError:
            return None
        except SnapshotError as error:
            aside = path.rename(name_aside(path))
            _log.error("the snapshot cannot be used (%s); it is set aside as %s", error, aside)
            self._health["set_aside"].append(aside.name)
            return None
        _log.info("restored %s", path)
        self.stamps, self.loaded_from = attachment.stamps, path.stat().st_mtime
        if not kept_blocks:
            self._note_dropped("the snapshot is of another identity mode, so the streams are replayed")
        return attachment.journal

    def _load_journal(self, files: list[Path]) -> None:
        is_whole = True
        for path in files:
            self._save_is_due = True
            self.loaded_from = max(self.loaded_from, path.stat().st_mtime)
            is_whole &= path.suffix != ".incomplete"
            is_damaged = False
            for entry in journal.read(path):
                if entry is None:
                    is_whole, is_damaged = False, True
                elif isinstance(entry, bytes):
                    is_whole &= self._apply_saved_events(entry)
                else:
                    self._apply(entry)
            if is_damaged:
                self._keep_a_copy(path)
        if not is_whole and self._registry.forget_fed_blocks():
            self._note_dropped("the journal lacks some of the events that were fed over HTTP")

    def _apply_saved_events(self, body: bytes) -> bool:
        """Says whether the other workers' blocks can still be trusted. A lowered limit can refuse a body."""
        try:
            batch = self._index.decode_events(body)
        except InvalidInputError:
            return False
        try:
            self._index.apply_events(batch, self._registry.members_to_feed(batch))
        except InvalidInputError, UnknownInstanceError:
            self._registry.forget_fed_blocks([batch.instance_id])
        return True

    def _keep_a_copy(self, damaged: Path) -> None:
        aside = name_aside(damaged)
        with contextlib.suppress(OSError):  # a full disk is no reason not to start
            shutil.copy(damaged, aside)
        _log.error("%s has damaged lines, which are skipped; a copy is set aside as %s", damaged, aside)
        self._health["set_aside"].append(aside.name)
