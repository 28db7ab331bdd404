"""What a snapshot holds beside the index."""

from typing import Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kvconductor._common.registration import Registration, Tier
from kvconductor._core import SnapshotError
from kvconductor.conductor.changes import EtcdVersion, Stamps
from kvconductor.conductor.members import Member
from kvconductor.errors import describe_faults
from kvconductor.streams.ordering import Position
from kvconductor.streams.stream import Stream

type _SavedStamps = list[tuple[str, int, int]]  # instance id, rank, stamp


class SavedStream(BaseModel):
    model_config = ConfigDict(populate_by_name=True)

    number: int = Field(validation_alias="feed", serialization_alias="feed")  # in the index
    url: str
    tier: Tier
    last_seq: int | None
    last_sha256: str  # of that batch's payload
    proven: bool  # connected to the publisher of `last_seq` when it was saved

    @classmethod
    def of(cls, stream: Stream, tier: Tier) -> Self:
        last_seq, sha256 = stream.ordering.position or (None, "")
        return cls(
            number=stream.number,
            url=stream.link.url,
            tier=tier,
            last_seq=last_seq,
            last_sha256=sha256,
            proven=not stream.ordering.hidden,
        )

    @property
    def position(self) -> Position | None:
        return None if self.last_seq is None else Position(self.last_seq, self.last_sha256)


class SavedMember(BaseModel):
    member: int
    registration: Registration
    implicit: bool  # made by `POST /events`
    streams: list[SavedStream]
    fed_at: float | None = None

    @classmethod
    def of(cls, member: Member) -> Self:
        return cls(
            member=member.number,
            registration=member.registration,
            implicit=member.implicit,
            streams=[SavedStream.of(stream, tier) for stream, tier in member.streams.items()],
            fed_at=member.fed_at,
        )


class Attachment(BaseModel):
    """The part of a snapshot that the core does not read, as JSON with the field names of `/register`.

    It is part of the stored format. A reader ignores keys that it does not know, so a new key needs a
    default, and any other change a new format number in the core.
    """

    members: list[SavedMember]
    unstarted: list[Registration] = []
    journal: int = 0  # the number of the first journal file that is newer than this snapshot
    etcd: EtcdVersion = EtcdVersion()
    registered_at: _SavedStamps = []
    removed_at: _SavedStamps = []

    def encode(self) -> bytes:
        return self.model_dump_json(by_alias=True).encode()

    @classmethod
    def decode(cls, attachment: bytes) -> Self:
        try:
            return cls.model_validate_json(attachment)
        except ValidationError as error:
            faults = describe_faults(error.errors())
            raise SnapshotError(f"its registrations are unreadable: {faults}") from None

    @property
    def stamps(self) -> Stamps:
        return Stamps(
            registered={(instance_id, rank): stamp for instance_id, rank, stamp in self.registered_at},
            removed={(instance_id, rank): stamp for instance_id, rank, stamp in self.removed_at},
            etcd=self.etcd,
        )

    @stamps.setter
    def stamps(self, stamps: Stamps) -> None:
        self.registered_at = [(*key, stamp) for key, stamp in stamps.registered.items()]
        self.removed_at = [(*key, stamp) for key, stamp in stamps.removed.items()]
        self.etcd = stamps.etcd
