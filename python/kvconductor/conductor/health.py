"""What can be wrong with a conductor itself."""

from typing import TypedDict


class Unstarted(TypedDict):
    """A registration that was accepted once and cannot be followed now. It is kept, and tried again."""

    instance_id: str
    dp_rank: int
    model_name: str
    tenant_id: str
    reason: str


class Health(TypedDict):
    saving_error: str | None  # why a write to `state_dir` failed; None again after a good snapshot
    saving_failures: int
    saved_at: float | None  # Unix time of this process's last good snapshot
    set_aside: list[str]  # state files that this start found damaged
    index_dropped: str | None  # why this start dropped saved blocks
    unstarted: list[Unstarted]
