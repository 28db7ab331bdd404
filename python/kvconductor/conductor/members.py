"""Who is registered: the table of workers and pools, and which of them a `POST /events` is about."""

from dataclasses import dataclass, field

from kvconductor._common.registration import Registration, Role, Tier
from kvconductor._core import EventBatch
from kvconductor.errors import LimitExceededError, UnknownInstanceError
from kvconductor.streams.stream import Stream

# What tells an instance's members apart: the rank, or for an implicit worker its rank, model and tenant.
type _Slot = int | tuple[int, str, str]


@dataclass(eq=False)
class Member:
    number: int  # in the index
    registration: Registration
    implicit: bool = False  # only `POST /events` has named it
    restored: bool = False  # and not registered again since
    fed_at: float | None = None  # Unix time of the last `POST /events` for it
    streams: dict[Stream, Tier] = field(default_factory=dict)  # complete before the member is listed
    role: Role = field(init=False)  # as registered

    def __post_init__(self) -> None:
        self.role = self.registration.role

    @property
    def model(self) -> tuple[str, str]:
        return self.registration.model, self.registration.tenant_id

    @property
    def slot(self) -> _Slot:
        return _full_slot(self.registration) if self.implicit else self.registration.dp_rank


class Members:
    """The loop changes it, and any thread may read it."""

    def __init__(self, max_streams: int) -> None:
        self._max_streams = max_streams
        self._weight = 0
        self._instances: dict[str, dict[_Slot, Member]] = {}
        self._models: dict[tuple[str, str], dict[Member, None]] = {}  # ordered sets, by model and tenant

    def all(self) -> list[Member]:
        return [member for slots in self._instances.copy().values() for member in slots.copy().values()]

    def of(self, instance_id: str) -> list[Member]:
        return list(self._instances.get(instance_id, {}).copy().values())

    def registered(self, registration: Registration) -> Member | None:
        return self._instances.get(registration.instance_id, {}).get(registration.dp_rank)

    def implicit(self, registration: Registration) -> Member | None:
        return self._instances.get(registration.instance_id, {}).get(_full_slot(registration))

    def of_model(self, model: str, tenant_id: str) -> list[Member]:
        return list(self._models.get((model, tenant_id), {}).copy())

    def block_size_of(self, model: str, tenant_id: str) -> int | None:
        """As one of the model's members has registered it."""
        return next((member.registration.block_size for member in self.of_model(model, tenant_id)), None)

    def check_room(self, *added: Registration, replacing: Member | None = None) -> None:
        more = sum(map(_weight, added)) - (_weight(replacing.registration) if replacing else 0)
        if more > 0 and self._weight + more > self._max_streams:
            raise LimitExceededError(f"more streams than max_streams ({self._max_streams}) allows")

    def put(self, member: Member) -> None:
        """In place of whoever has its slot."""
        slots = self._instances.setdefault(member.registration.instance_id, {})
        old, slots[member.slot] = slots.get(member.slot), member
        self._weight += _weight(member.registration)
        self._models.setdefault(member.model, {})[member] = None
        if old:
            self._uncount(old)

    def discard(self, member: Member) -> None:
        instance_id = member.registration.instance_id
        slots = self._instances.get(instance_id, {})
        if slots.get(member.slot) is member:
            del slots[member.slot]
            self._uncount(member)
            if not slots:
                del self._instances[instance_id]

    def _uncount(self, member: Member) -> None:
        self._weight -= _weight(member.registration)
        del self._models[member.model][member]
        if not self._models[member.model]:
            del self._models[member.model]

    def addressed_by(self, batch: EventBatch) -> tuple[dict[int, Member], list[Registration]]:
        """The member for each rank of the batch, and the implicit workers that it still needs."""
        slots = self._instances.get(batch.instance_id, {}).copy()
        found, missing = {}, []
        for rank in batch.dp_ranks:
            member = slots.get(rank) or next((each for each in slots.values() if not each.implicit), None)
            known = member.registration if member else None
            model = batch.model_name or (known and known.model)
            if not model:
                raise UnknownInstanceError(f"instance {batch.instance_id} not found")
            slot = rank, model, batch.tenant_id or (known.tenant_id if known else "default")
            if known is None or _full_slot(known) != slot:
                member = slots.get(slot)
            if member:
                found[rank] = member
            else:
                missing.append(_implicit_registration(batch, slot, known))
        return found, missing


def _weight(registration: Registration) -> int:
    """A worker without streams counts too, or nothing would bound their number."""
    return len(registration.stream_tiers) or 1


def _full_slot(registration: Registration) -> tuple[int, str, str]:
    return registration.dp_rank, registration.model, registration.tenant_id


def _implicit_registration(
    batch: EventBatch, slot: tuple[int, str, str], sibling: Registration | None
) -> Registration:
    rank, model, tenant_id = slot
    fields = {"instance_id": batch.instance_id, "engine_type": "vLLM", "block_size": batch.block_size}
    if sibling and sibling.model == model:
        fields = sibling.model_dump(exclude={"endpoints", "endpoint", "replay_endpoint"})
    return Registration.parse(fields | {"dp_rank": rank, "model": model, "tenant_id": tenant_id})
