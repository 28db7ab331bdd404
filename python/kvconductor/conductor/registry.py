"""Turns registrations into members of the index and their streams, and saves and restores them."""

import logging
from collections.abc import Iterable, Mapping

from kvconductor._common.registration import Registration, Tier, WorkerKey
from kvconductor._core import EventBatch, Index, SnapshotError
from kvconductor.conductor.members import Member, Members
from kvconductor.conductor.readiness import Readiness
from kvconductor.conductor.snapshots import SavedMember, SavedMembers, SavedStream
from kvconductor.conductor.views import WorkerStatesCache
from kvconductor.errors import InvalidInputError, UnknownInstanceError
from kvconductor.settings import Settings
from kvconductor.streams.intake import Intake
from kvconductor.streams.ordering import Position
from kvconductor.streams.replay import Replays
from kvconductor.streams.stream import Stream
from kvconductor.streams.transport.link import Link
from kvconductor.streams.transport.loop import Loop
from kvconductor.streams.transport.sockets import Sockets

_log = logging.getLogger(__name__)


class Registry:
    """Every method but `close` runs on `loop`."""

    def __init__(self, index: Index, settings: Settings) -> None:
        self.members = Members(settings.max_streams)
        self.readiness = Readiness(self.members)
        self._index = index
        self._settings = settings
        self.worker_states = WorkerStatesCache(index, self.members)
        self._intake = Intake(index, self.worker_states.invalidate)
        self.loop = Loop(self._intake.end_round)
        self._sockets = Sockets(self.loop, settings)
        self._replays = Replays(self._sockets)
        self.loop.start()

    def close(self) -> None:
        self.loop.stop()
        self._sockets.close()

    def check(self, registration: Registration) -> Member | None:
        """Refuses a registration that is over a limit. Returns the member that it would replace."""
        registration.check_lengths(self._settings.max_name_bytes)
        old = self.members.registered(registration) or self.members.implicit(registration)
        self.members.check_room(registration, replacing=old)
        self._sockets.make_room(len(registration.stream_tiers) - (len(old.streams) if old else 0))
        return old

    def add(self, registration: Registration) -> None:
        old = self.check(registration)
        old_links = [stream.link for stream in old.streams] if old else []
        links = self.open_links(registration, old_links)
        # Nothing below is refused. The new member comes before the old one goes, so its model never lapses.
        if old and self._keeps_blocks(old, registration):
            member = Member(old.number, registration)
            self._attach_streams(member, links, inherited=old.streams)
        else:
            member = self._new_member(registration)
            if old:
                self._drop_blocks(old)
            self._attach_streams(member, links, inherited={})
        self._list(member)
        if old:
            self.members.discard(old)
            self.worker_states.invalidate()
        for link in set(old_links) - set(links.values()):
            link.close()
        if twin := self.members.implicit(registration):
            self._remove(twin)

    def remove(self, instance_id: str, dp_rank: int) -> None:
        """An instance's last registered rank takes along the ranks that only its events named."""
        if not (members := self.members.of(instance_id)):
            raise UnknownInstanceError(f"instance {instance_id} not found")
        is_the_last = [member.slot for member in members if not member.implicit] == [dp_rank]
        for member in members:
            if is_the_last or member.registration.dp_rank == dp_rank:
                self._remove(member)

    def add_implicit(self, batch: EventBatch) -> dict[int, int]:
        """Makes the workers that a batch needs, and returns the member number for each of its ranks."""
        numbers, missing = self.members.addressed_by(batch)
        self.members.check_room(*missing)
        for registration in missing:
            member = self._new_member(registration, implicit=True)
            self._list(member)
            numbers[registration.dp_rank] = member.number
        return numbers

    def open_links(self, registration: Registration, reusable: Iterable[Link] = ()) -> dict[str, Link]:
        """A link for each URL, or an error and no new socket."""
        kept = {link.url: link for link in reusable if link.bind == registration.bind}
        opened: dict[str, Link] = {}
        try:
            for url in registration.stream_tiers.keys() - kept.keys():
                opened[url] = Link(self._sockets, url, bind=registration.bind)
        except BaseException:
            for link in opened.values():
                link.close()
            raise
        return {url: kept.get(url) or opened[url] for url in registration.stream_tiers}

    def snapshot(self) -> bytes:
        return self._index.save(
            SavedMembers(members=[_saved(member) for member in self.members.all()]).encode()
        )

    def restore(self, snapshot: bytes, early_links: Mapping[WorkerKey, list[Link]] | None = None) -> None:
        """Replaces everything, or raises SnapshotError and takes nothing from the snapshot.

        `early_links` have been connected since before a running peer made the snapshot, so they go on from
        its positions without a gap and need no proof. Those that are used are taken out of their lists.
        """
        attachment = self._index.restore(snapshot)
        for member in self.members.all():  # not through the index, where their numbers now mean others
            self.members.discard(member)
            for stream in member.streams:
                stream.close()
                stream.link.close()
        try:
            saved_members = SavedMembers.decode(attachment)
        except SnapshotError:
            self._index.restore(Index().save(b""))  # blocks that nobody follows must not be reported
            raise
        for saved in saved_members.members:
            early = [] if saved.implicit else (early_links or {}).get(saved.registration.key, [])
            try:
                self._restore_member(saved, early)
            except InvalidInputError as error:
                _log.error("%s is not restored: %s", _label(saved.registration), error)
                self._index.remove_member(saved.member)

    def _restore_member(self, saved: SavedMember, early: list[Link]) -> None:
        member = Member(saved.member, saved.registration, implicit=saved.implicit, restored=True)
        self.members.check_room(saved.registration)
        self._sockets.make_room(len(saved.streams) - len(early))
        links = self.open_links(saved.registration, early)
        for was in saved.streams:
            link = links[was.url]
            position = None if was.last_seq is None else Position(was.last_seq, was.last_sha256)
            stream = self._new_stream(member, was.number, link, position)
            if was.proven and link in early:
                stream.mark("back")
            else:
                stream.drop()
            if link in early:
                early.remove(link)
            link.listen(stream)
            member.streams[stream] = was.tier
        self._list(member)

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
                link.listen(stream)
            else:
                del unused[stream]
                if (stream.link, stream.replay_url) != (link, replay_url):
                    stream.move(link, replay_url)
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
            restores_all_groups=(
                settings.restores_all_groups if own.restores_all_groups is None else own.restores_all_groups
            ),
        )
        self.members.put(member)
        self.worker_states.invalidate()

    def _drop_blocks(self, member: Member) -> None:
        for stream in member.streams:
            stream.close()
        self._index.remove_member(member.number)

    def _remove(self, member: Member) -> None:
        self.members.discard(member)
        self.worker_states.invalidate()
        self._drop_blocks(member)
        for stream in member.streams:
            stream.link.close()


def _label(registration: Registration) -> str:
    return f"{registration.instance_id!r} rank {registration.dp_rank}"


def _replay_url(registration: Registration, url: str) -> str | None:
    """The replay socket is the engine's, whose stream is that of the highest tier."""
    return registration.replay_endpoint if url == next(iter(registration.stream_tiers)) else None


def _saved(member: Member) -> SavedMember:
    streams = []
    for stream, tier in member.streams.items():
        last_seq, sha256 = stream.ordering.position or (None, "")
        streams.append(
            SavedStream(
                number=stream.number,
                url=stream.link.url,
                tier=tier,
                last_seq=last_seq,
                last_sha256=sha256,
                proven=not stream.ordering.hidden,
            )
        )
    return SavedMember(
        member=member.number, registration=member.registration, implicit=member.implicit, streams=streams
    )
