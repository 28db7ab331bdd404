"""Changes of registration, as the journal and etcd keep them. Their fields are stored formats."""

import time
from dataclasses import dataclass, field

from pydantic import BaseModel

from kvconductor._common.registration import Registration, WorkerKey, WorkerName

MOST_REMEMBERED_REMOVALS = 16_384


class Registered(BaseModel):
    registration: Registration
    stamp: int = 0  # see `Stamps`; 0 outside a group of replicas

    @property
    def key(self) -> WorkerKey:
        return self.registration.key


class Unregistered(WorkerName):
    stamp: int = 0


class EtcdVersion(BaseModel):
    """How far a replica has followed etcd."""

    generation: str | None = None  # a random name, which a new or wiped etcd gets from its first replica
    revision: int = 0  # etcd's number for the last change of a registration


type Change = Registered | Unregistered | EtcdVersion


@dataclass
class Stamps:
    """When each worker's registration last changed. After etcd has lost its data, the later change wins."""

    registered: dict[WorkerKey, int] = field(default_factory=dict)
    removed: dict[WorkerKey, int] = field(default_factory=dict)  # oldest first
    etcd: EtcdVersion = field(default_factory=EtcdVersion)

    def of(self, key: WorkerKey) -> int:
        return self.registered.get(key) or self.removed.get(key, 0)

    def next_for(self, key: WorkerKey) -> int:
        """Unix nanoseconds. It is above the last one even if that came from a clock that runs fast."""
        return max(time.time_ns(), self.of(key) + 1)

    def note(self, change: Change) -> None:
        if isinstance(change, EtcdVersion):
            self.etcd = change
            return
        self.registered.pop(change.key, None)
        self.removed.pop(change.key, None)
        if change.stamp:
            (self.registered if isinstance(change, Registered) else self.removed)[change.key] = change.stamp
        if len(self.removed) > MOST_REMEMBERED_REMOVALS:
            del self.removed[next(iter(self.removed))]
