"""Turns registrations into members of the index and their streams, on the thread that follows the streams."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Concatenate

from kvconductor._common.registration import Registration, Tier, WorkerKey
from kvconductor._core import EventBatch, Index, SnapshotError
from kvconductor.conductor.changes import Stamps
from kvconductor.conductor.health import Unstarted
from kvconductor.conductor.members import Member, Members
from kvconductor.conductor.readiness import Readiness
from kvconductor.conductor.snapshots import Attachment, SavedMember
from kvconductor.conductor.views import WorkerStatesCache
from kvconductor.errors import InvalidInputError, UnknownInstanceError
from kvconductor.settings import Settings
from kvconductor.streams.intake import Intake
from kvconductor.streams.ordering import Position
from kvconductor.streams.replay import Replays
from kvconductor.streams.standby import Standby
from kvconductor.streams.stream import Stream
from kvconductor.streams.transport.addresses import AddressInUseError
from kvconductor.streams.transport.link import Link
from kvconductor.streams.transport.sockets import Sockets

_log = logging.getLogger(__name__)

_REBIND_SECS = 0.2


def _on_the_loop[**P, T](
    method: Callable[Concatenate[Registry, P], T],
) -> Callable[Concatenate[Registry, P], T]:
    """The caller waits while the registry's thread runs the method. That thread must not call it."""

    @functools.wraps(method)
    def call(self: Registry, /, *args: P.args, **options: P.kwargs) -> T:
        def job() -> T:
            try:
                return method(self, *args, **options)
            finally:
                self.worker_states.invalidate()

        return self.loop.call(job)

    return call


class Registry:
    """Its public methods are for other threads. `State` sees to it that one change comes at a time."""

    def __init__(self, index: Index, settings: Settings) -> None:
        self.members = Members(settings.max_streams)
        self.readiness = Readiness(self.members)
        self.worker_states = WorkerStatesCache(index, self.members)
        self._index = index
        self._settings = settings
        self._unstarted: dict[WorkerKey, tuple[Registration, str]] = {}  # with the reason
        self._standbys: dict[Link, Standby] | None = None
        self._intake = Intake(index, self.worker_states.invalidate)
        self._sockets = Sockets(settings, self._intake.end_round)
        self._replays = Replays(self._sockets)
        self.loop = self._sockets.loop
        self.loop.start()

    def close(self) -> None:
        self._sockets.close()

    def registrations(self) -> dict[WorkerKey, Registration]:
        """All that were accepted, started or not."""
        started = {
            each.registration.key: each.registration for each in self.members.all() if not each.implicit
        }
        return started | {key: registration for key, (registration, _) in self._unstarted.copy().items()}

    def unstarted(self) -> list[Unstarted]:
        return [
            Unstarted(
                instance_id=own.instance_id,
                dp_rank=own.dp_rank,
                model_name=own.model,
                tenant_id=own.tenant_id,
                reason=reason,
            )
            for own, reason in self._unstarted.copy().values()
        ]

    def has(self, registration: Registration) -> bool:
        member = self.members.registered(registration)
        return member is not None and member.registration == registration

    def check_known(self, instance_id: str) -> None:
        if not (self.members.of(instance_id) or any(key[0] == instance_id for key in self._unstarted.copy())):
            raise UnknownInstanceError(f"instance {instance_id} not found")

    def check(self, registration: Registration) -> Member | None:
        """Refuses a registration that is over a limit. Returns the member that it would replace."""
        registration.check_lengths(self._settings.max_name_bytes)
        old = self.members.registered(registration) or self.members.implicit(registration)
        self.members.check_room(registration, replacing=old)
        self._sockets.make_room(len(registration.stream_tiers) - (len(old.streams) if old else 0))
        return old

    def add(self, registration: Registration) -> None:
        deadline = time.monotonic() + _REBIND_SECS
        while True:
            try:
                return self._try_to_add(registration)
            except AddressInUseError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.005)

    def add_or_keep(self, registration: Registration) -> None:
        """For one that was accepted before, here or by another replica, and so cannot be refused."""
        try:
            self.add(registration)
        except InvalidInputError as error:
            self._replace_by_unstarted(registration, error)

    def retry_unstarted(self) -> None:
        """Stops at the first that still fails, which goes last, so that a call costs little."""
        for key, (registration, _) in self._unstarted.copy().items():
            try:
                self._try_to_add(registration)
            except InvalidInputError as error:
                self._unstarted = {other: kept for other, kept in self._unstarted.items() if other != key} | {
                    key: (registration, str(error))
                }
                return
            _log.info("%s is followed now", _label(registration))

    @_on_the_loop
    def remove(self, key: WorkerKey) -> None:
        """An instance's last registered rank takes along the ranks that only its events named."""
        instance_id, dp_rank = key
        self._unstarted.pop(key, None)
        members = self.members.of(instance_id)
        is_the_last = [member.slot for member in members if not member.implicit] == [dp_rank]
        for member in members:
            if is_the_last or member.registration.dp_rank == dp_rank:
                self._remove(member)

    def members_to_feed(self, batch: EventBatch) -> dict[int, int]:
        """The member number for each rank of a `POST /events`. Makes the workers that it needs."""
        members, missing = self.members.addressed_by(batch)
        if missing:
            members |= self._add_implicit(missing)
        for member in members.values():
            member.fed_at = time.time()
        return {rank: member.number for rank, member in members.items()}

    @_on_the_loop
    def forget_fed_blocks(self, instance_ids: Collection[str] | None = None) -> int:
        """Starts afresh the members that `POST /events` may have fed, and returns how many they are."""
        fed = [
            member
            for member in self.members.all()
            if (member.fed_at or not member.streams)
            and (instance_ids is None or member.registration.instance_id in instance_ids)
        ]
        for old in fed:
            member = self._new_member(old.registration, implicit=old.implicit)
            member.restored = old.restored
            self._drop_blocks(old)
            self._attach_streams(member, {stream.link.url: stream.link for stream in old.streams}, {})
            self._list(member)
        return len(fed)

    @contextlib.contextmanager
    def standing_by(self) -> Iterator[None]:
        """Meanwhile the streams connect and keep what they receive, but apply nothing and replay nothing."""
        if self._standbys is not None:
            yield
            return
        self._stand_by()
        try:
            yield
        finally:
            self._resume()

    @_on_the_loop
    def needed_positions(self) -> dict[tuple[str, int, str], int | None]:
        """By instance, rank and URL, the number that a snapshot must have reached for no batch to be missed.

        It lists the connected streams. None stands for one that has received nothing yet.
        """
        standbys = self._standbys or {}
        return {
            (*member.registration.key, stream.link.url): standbys[stream.link].needed
            for member in self.members.all()
            for stream in member.streams
            if stream.link.connected_at is not None
        }

    def is_connecting(self) -> bool:
        return self._sockets.connected_links < self._sockets.links

    def snapshot(self, stamps: Stamps, first_journal_file: int = 0) -> bytes:
        def save() -> bytes:
            attachment = Attachment(
                members=[SavedMember.of(member) for member in self.members.all()],
                unstarted=[registration for registration, _ in self._unstarted.values()],
                journal=first_journal_file,
            )
            attachment.stamps = stamps
            return self._index.save(attachment.encode())

        return self.loop.call(save)

    @_on_the_loop
    def restore(self, snapshot: bytes, made_after: float | None = None) -> tuple[Attachment, bool]:
        """Replaces everything, or raises SnapshotError. Also says whether the blocks were kept.

        The streams must be standing by. `made_after` is for a running peer's snapshot: links that were
        connected by then can go on from its positions.
        """
        encoded, kept_blocks = self._index.load(snapshot)
        links: dict[WorkerKey, list[Link]] = {}
        for member in self.members.all():  # not through the index, where their numbers now mean others
            self.members.discard(member)
            for stream in member.streams:
                stream.close()
                links.setdefault(member.registration.key, []).append(stream.link)
        self._unstarted = {}
        try:
            attachment = Attachment.decode(encoded)
            for saved in sorted(attachment.members, key=lambda saved: saved.implicit):
                own_links = [] if saved.implicit else links.pop(saved.registration.key, [])
                self._restore_member(saved, own_links, made_after, kept_blocks=kept_blocks)
        except SnapshotError:
            self._index.load(Index().save(b""))  # blocks that nobody follows must not be reported
            raise
        finally:
            for unused in links.values():
                _close(unused)
        for registration in attachment.unstarted:
            try:
                self._add(registration)
            except InvalidInputError as error:
                self._keep_unstarted(registration, error)
        return attachment, kept_blocks

    @_on_the_loop
    def _try_to_add(self, registration: Registration) -> None:
        self._add(registration)

    @_on_the_loop
    def _replace_by_unstarted(self, registration: Registration, error: InvalidInputError) -> None:
        if old := self.members.registered(registration):
            self._remove(old)
        self._keep_unstarted(registration, error)

    @_on_the_loop
    def _add_implicit(self, registrations: list[Registration]) -> dict[int, Member]:
        self.members.check_room(*registrations)
        members = {}
        for registration in registrations:
            members[registration.dp_rank] = member = self._new_member(registration, implicit=True)
            self._list(member)
        return members

    @_on_the_loop
    def _stand_by(self) -> None:
        streams = [stream for member in self.members.all() for stream in member.streams]
        self._standbys = {stream.link: stream.stand_by() for stream in streams}

    @_on_the_loop
    def _resume(self) -> None:
        standbys, self._standbys = self._standbys or {}, None
        for member in self.members.all():
            for stream in member.streams:
                stream.resume(standbys[stream.link])

    # The rest runs on the loop.

    def _add(self, registration: Registration) -> None:
        old = self.check(registration)
        old_links = [stream.link for stream in old.streams] if old else []
        links = self._open_links(registration, old_links)
        # Nothing below is refused. The new member comes before the old one goes, so its model never lapses.
        if old and self._keeps_blocks(old, registration):
            member = Member(old.number, registration, fed_at=old.fed_at)
            self._attach_streams(member, links, inherited=old.streams)
        else:
            member = self._new_member(registration)
            if old:
                self._drop_blocks(old)
            self._attach_streams(member, links, inherited={})
        self._list(member)
        self._unstarted.pop(registration.key, None)
        if old:
            self.members.discard(old)
        _close(set(old_links) - set(links.values()))
        if twin := self.members.implicit(registration):
            self._remove(twin)

    def _keep_unstarted(self, registration: Registration, error: InvalidInputError) -> None:
        _log.error("%s is kept, but cannot be followed now: %s", _label(registration), error)
        self._unstarted[registration.key] = registration, str(error)

    def _restore_member(
        self, saved: SavedMember, reusable: list[Link], made_after: float | None, *, kept_blocks: bool
    ) -> None:
        registration, links = saved.registration, {}
        try:
            if not saved.implicit:  # which has no registration to keep, and takes no descriptors
                self.members.check_room(registration)
                self._sockets.make_room(len(saved.streams) - len(reusable))
                links = self._open_links(registration, reusable)
        except InvalidInputError as error:
            self._index.remove_member(saved.member)
            self._keep_unstarted(registration, error)
            return
        finally:
            _close(set(reusable) - set(links.values()))
        member = Member(saved.member, registration, saved.implicit, restored=True, fed_at=saved.fed_at)
        for was in saved.streams:
            if not kept_blocks:
                self._index.mark(was.number, "restarted")
            stream = self._new_stream(
                member, was.number, links[was.url], was.position if kept_blocks else None
            )
            stream.drop()
            standby = self._listen(stream)
            assert standby
            standby.position_right_at = made_after if was.proven else None
            member.streams[stream] = was.tier
        self._list(member)

    def _open_links(self, registration: Registration, reusable: Iterable[Link]) -> dict[str, Link]:
        """A link for each URL, or an error and no new socket."""
        kept = {link.url: link for link in reusable if link.bind == registration.bind}
        opened: dict[str, Link] = {}
        try:
            for url in registration.stream_tiers.keys() - kept.keys():
                opened[url] = Link(self._sockets, url, bind=registration.bind)
        except BaseException:
            _close(opened.values())
            raise
        return {url: kept.get(url) or opened[url] for url in registration.stream_tiers}

    def _listen(self, stream: Stream) -> Standby | None:
        """Gives the stream its link's messages, now or when standing by ends."""
        if self._standbys is None:
            stream.link.listen(stream)
            return None
        if stream.link not in self._standbys:
            self._standbys[stream.link] = Standby(stream.link)
        return self._standbys[stream.link]

    def _keeps_blocks(self, old: Member, new: Registration) -> bool:
        was, status = old.registration, self._index.member_status(old.number)
        return (
            (was.model, was.tenant_id, was.block_size) == (new.model, new.tenant_id, new.block_size)
            and (old.implicit or was.backend == new.backend)
            and (new.role == was.role or (status is not None and new.role == status["role"]))
        )

    def _new_member(self, registration: Registration, *, implicit: bool = False) -> Member:
        number = self._index.add_member(
            *registration.key,
            model=registration.model,
            tenant_id=registration.tenant_id,
            block_size=registration.block_size,
            role=registration.role,
        )
        return Member(number, registration, implicit)

    def _new_stream(
        self, member: Member, number: int, link: Link, position: Position | None = None
    ) -> Stream:
        return Stream(
            self._intake,
            self._replays,
            owner=_label(member.registration),
            number=number,
            link=link,
            replay_url=_replay_url(member.registration, link.url),
            position=position,
        )

    def _attach_streams(self, member: Member, links: dict[str, Link], inherited: dict[Stream, Tier]) -> None:
        """A tier keeps its stream, and so its blocks, even under a new URL."""
        unused = inherited.copy()
        for url, tier in member.registration.stream_tiers.items():
            link, replay_url = links[url], _replay_url(member.registration, url)
            candidates = [stream for stream in unused if unused[stream] == tier]
            stream = min(candidates, key=lambda stream: stream.link is not link, default=None)
            if stream is None:
                stream = self._new_stream(member, self._index.add_stream(member.number, url, tier), link)
                self._listen(stream)
            else:
                del unused[stream]
                if (stream.link, stream.replay_url) != (link, replay_url):
                    stream.move(link, replay_url)
                    self._listen(stream)
                    self._index.move_stream(stream.number, url)
            member.streams[stream] = tier
        for stream in unused:
            stream.close()
            self._index.remove_stream(stream.number)

    def _list(self, member: Member) -> None:
        own, settings = member.registration, self._settings
        self._index.set_options(
            member.number,
            sglang=own.engine_type.lower() == "sglang",
            count_copies=settings.count_copies if own.count_copies is None else own.count_copies,
            offload=own.offload or settings.offload,
            older_drafter=own.older_drafter,
            restores_all_groups=(
                settings.restores_all_groups if own.restores_all_groups is None else own.restores_all_groups
            ),
        )
        self.members.put(member)

    def _drop_blocks(self, member: Member) -> None:
        for stream in member.streams:
            stream.close()
        self._index.remove_member(member.number)

    def _remove(self, member: Member) -> None:
        self.members.discard(member)
        self._drop_blocks(member)
        _close(stream.link for stream in member.streams)


def _label(registration: Registration) -> str:
    return f"{registration.instance_id!r} rank {registration.dp_rank}"


def _replay_url(registration: Registration, url: str) -> str | None:
    """The replay socket is the engine's, whose stream is that of the highest tier."""
    return registration.replay_endpoint if url == next(iter(registration.stream_tiers)) else None


def _close(links: Iterable[Link]) -> None:
    for link in links:
        link.close()
