"""The embeddable conductor. The server is a thin layer over it."""

import atexit
import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self, Unpack

from kvconductor._common.arguments import Integers, Media, events_body, hashed_on_device, on_host, unpacked
from kvconductor._common.periodic import Periodic
from kvconductor._common.prompt import Prompt
from kvconductor._common.registration import RegisterOptions, Registration, WorkerName
from kvconductor._core import INDEX_DEFAULTS, Index, Matches
from kvconductor.conductor import views
from kvconductor.conductor.health import Health
from kvconductor.conductor.registry import Registry
from kvconductor.conductor.state import State
from kvconductor.errors import InvalidInputError, UnavailableError
from kvconductor.offload import is_tensor
from kvconductor.settings import Settings

if TYPE_CHECKING:
    from kvconductor.conductor.replication.replica import Replica


class Conductor:
    """Follows the workers' event streams on a thread of its own, and answers queries on the caller's.

    Threads may share it; a forked child may not. `overrides` are fields of `Settings`.
    """

    def __init__(self, settings: Settings | None = None, **overrides: Any) -> None:
        self.settings = Settings.parse({**dict(settings or ()), **overrides})
        self.index = Index(**self.settings.model_dump(include=set(INDEX_DEFAULTS)))
        self._refusal: str | None = None  # why it can no longer be used
        self._replica: Replica | None = None
        with contextlib.ExitStack() as parts:
            self._start(parts)
            self._parts = parts.pop_all()
        _open_conductors.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Saves a last snapshot if there is a `state_dir`, and closes every socket.

        If that snapshot fails, it closes everything all the same and raises UnavailableError.
        """
        try:
            _open_conductors.remove(self)
        except KeyError:
            return
        self._refusal = "the conductor is closed"
        self._parts.close()

    def register(self, instance_id: str, **options: Unpack[RegisterOptions]) -> None:
        """Follows a worker or a pool. Connecting goes on in the background; `streams` shows how far it is."""
        self.add(Registration.from_options(instance_id, options))

    def add(self, registration: Registration) -> None:
        """`register`, for a registration that has been parsed."""
        self._check_open()
        (self._replica or self._state).add(registration)

    def unregister(self, instance_id: str, dp_rank: int = 0) -> None:
        """When this returns, the worker is in no answer."""
        self._check_open()
        worker = WorkerName.parse({"instance_id": instance_id, "dp_rank": dp_rank})
        (self._replica or self._state).remove(worker.key)

    def query(
        self,
        model: str,
        token_ids: Integers,
        *,
        lora_name: str | None = None,
        cache_salt: str | None = None,
        media: Media | None = None,
        block_size: int | None = None,
        tenant_id: str = "default",
        predict: bool = False,
    ) -> Matches:
        """The workers that hold a prefix of the prompt, by (instance id, DP rank).

        With `predict` the tokens are the whole prompt, and `matched_tokens` is what the engine will report.
        """
        self._check_open()
        if type(token_ids) is Prompt:
            token_ids, lora_name, cache_salt, predict = unpacked(token_ids, lora_name, cache_salt, predict)
        elif type(token_ids) is not list and is_tensor(token_ids):
            size = block_size or self._registry.members.block_size_of(model, tenant_id)
            if not predict and (hashes := hashed_on_device(token_ids, size)) is not None:
                with contextlib.suppress(InvalidInputError):
                    return self.index.query_by_hash(
                        model, hashes, tenant_id, size, lora_name, cache_salt, media, in_tokens=True
                    )
            token_ids = on_host(token_ids)
        return self.index.query(
            model, token_ids, tenant_id, block_size, lora_name, cache_salt, media, predict
        )

    def query_by_hash(
        self,
        model: str,
        block_hashes: Integers,
        *,
        lora_name: str | None = None,
        cache_salt: str | None = None,
        media: Media | None = None,
        block_size: int | None = None,
        tenant_id: str = "default",
    ) -> Matches:
        """`query` for content hashes. Its `matched_tokens` count blocks."""
        self._check_open()
        hashes = on_host(block_hashes)
        return self.index.query_by_hash(model, hashes, tenant_id, block_size, lora_name, cache_salt, media)

    def apply_events(
        self,
        instance_id: str,
        events: Iterable[Mapping[str, Any]],
        *,
        model: str | None = None,
        tenant_id: str | None = None,
    ) -> int:
        """Applies events in the form of `POST /events`, all or none, and returns how many applied."""
        return self.post_events(events_body(instance_id, events, model, tenant_id))

    def post_events(self, body: bytes) -> int:
        """`apply_events`, for a JSON body."""
        self._check_open()
        return (self._replica or self._state).post_events(body)

    def workers(self) -> dict[str, Any]:
        """The body of `GET /workers`."""
        self._check_open()
        return views.workers(self.index, self._registry.members.all())

    def streams(self) -> list[dict[str, Any]]:
        """The list in `GET /streams`."""
        return list(self.iter_streams())

    def iter_streams(self) -> Iterator[dict[str, Any]]:
        self._check_open()
        return views.streams(self._registry.members.all())

    def members(self) -> list[dict[str, Any]]:
        """The role and the blocks of each worker and pool, those that are fed over HTTP too."""
        return list(self.iter_members())

    def iter_members(self) -> Iterator[dict[str, Any]]:
        self._check_open()
        return views.members(self.index, self._registry.members.all())

    def worker_states(self, model: str, *, tenant_id: str = "default") -> views.WorkerStates:
        """For each worker of a model, whether its engine's stream is up, and the block size in use.

        Cheap enough for every request: it returns the same object until something may have changed.
        """
        self._check_open()
        return self._registry.worker_states.of(model, tenant_id)

    def health(self) -> Health:
        """What is wrong with the conductor itself, as opposed to one of its streams."""
        return self._state.health()

    def ready(self) -> bool:
        """Whether the replays of the streams that it started with have ended or been given up."""
        self._check_open()
        return self._registry.readiness.reached()

    def etcd_is_away(self) -> bool:
        """Whether this is a replica that cannot reach etcd, and so refuses registration changes."""
        return self._replica is not None and not self._replica.reachable

    def snapshot(self) -> bytes:
        """Everything that another conductor needs in order to go on from here."""
        self._check_open()
        return self._state.snapshot()

    def _check_open(self) -> None:
        if self._refusal:
            raise UnavailableError(self._refusal)

    def _start(self, parts: contextlib.ExitStack) -> None:
        """`parts` stops what has been started, last first."""
        settings = self.settings
        self._registry = registry = Registry(self.index, settings)
        parts.callback(registry.close)
        self._state = state = State(settings, self.index, registry)
        parts.callback(state.close)
        parts.callback(state.stop_saving)
        if settings.etcd:
            self._replica = _replica_class()(settings, self.index, registry, state)
            parts.callback(self._replica.close)
        else:
            with registry.standing_by():
                state.load()
                state.add_configured()
            registry.readiness.start()

        def maintain() -> None:
            self.index.maintain()
            state.retry_unstarted()

        parts.callback(Periodic("maintenance", min(settings.maintenance_interval_secs, 1), maintain).stop)
        state.start_saving()


def _replica_class() -> type[Replica]:
    try:
        from kvconductor.conductor.replication.replica import Replica
    except ModuleNotFoundError as error:
        raise InvalidInputError(
            f"etcd: needs {error.name}; install the package with its `etcd` extra"
        ) from None
    return Replica


def _close_all() -> None:
    for conductor in list(_open_conductors):
        with contextlib.suppress(UnavailableError):  # it has been logged
            conductor.close()


def _disown_all() -> None:
    for conductor in _open_conductors:
        conductor._refusal = (
            "this Conductor was made before a fork, and its sockets and threads stayed with the parent; "
            "make it after the fork, or share one server through Client"
        )
        conductor._state.close()  # or the child would keep the directory locked after the parent has gone
    _open_conductors.clear()


_open_conductors: set[Conductor] = set()
atexit.register(_close_all)
os.register_at_fork(after_in_child=_disown_all)
