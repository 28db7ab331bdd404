"""From a coordinator's configuration and instances to the registrations that they need."""

import logging
import os
from collections.abc import Iterable, Iterator
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from kvconductor._common.registration import CENTRAL_BACKENDS, Name, Rank, Registration, WorkerKey
from kvconductor._common.urls import url_host
from kvconductor.config.models import ConductorConfig, is_pattern
from kvconductor.errors import InvalidInputError, describe_faults

_log = logging.getLogger(__name__)

_BACKENDS = {"": "Mooncake", "mooncake": "Mooncake", "memcache": "Memcache", "yuanrong": "YuanRong"}


class _Description(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    def __init__(self, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise InvalidInputError(describe_faults(error.errors())) from None


class Endpoint(_Description):
    """Where one DP rank runs. A port given here needs no pattern in the configuration, and overrides one."""

    id: Rank
    ip: Name
    kv_events_port: int | None = None
    kv_replay_port: int | None = None


class Instance(_Description):
    """An engine deployment: `dp_size` ranks on one `ip`, or one entry of `endpoints` for each rank."""

    id: int | Name
    role: Literal["prefill", "decode", "union"]
    model: Name
    ip: Name | None = None
    endpoints: tuple[Endpoint, ...] = ()
    dp_size: int = Field(default=1, ge=1, le=65535)
    engine_type: str | None = None

    @model_validator(mode="after")
    def _has_one_address(self) -> Self:
        if bool(self.ip) == bool(self.endpoints):
            raise ValueError("give either ip or endpoints")
        return self

    @property
    def instance_id(self) -> str:
        """Its name in registrations and matches."""
        engine = "sglang" if (self.engine_type or "").lower() == "sglang" else "vllm"
        return f"{engine}-{self.role}-{self.id}"

    @property
    def ranks(self) -> list[tuple[int, Endpoint]]:
        endpoints = (Endpoint(id=0, ip=self.ip),) if self.ip else self.endpoints
        if len(endpoints) == 1 and self.dp_size > 1:
            return [(rank, endpoints[0]) for rank in range(self.dp_size)]
        return [(endpoint.id, endpoint) for endpoint in endpoints]

    @property
    def workers(self) -> list[WorkerKey]:
        """What a router chooses among: every rank, unless the instance only decodes."""
        return [] if self.role == "decode" else [(self.instance_id, rank) for rank, _ in self.ranks]


def registrations_for(
    config: ConductorConfig, instances: Iterable[Instance], *, tenant_id: str = "default"
) -> list[Registration]:
    """Pools first, so that they are heard before the engines announce what they write there."""
    serving = [instance for instance in instances if instance.workers]
    backend = _BACKENDS.get(config.store_backend.lower(), config.store_backend)
    workers = [fields for instance in serving for fields in _workers(config, instance)]
    if backend.lower() in CENTRAL_BACKENDS:
        pools = list(_central_pool(config, backend, {instance.model for instance in serving}))
    else:
        engine_urls = {url for fields in workers for url in fields["endpoints"].values()}
        pools = list(_node_pools(config, backend, serving, engine_urls))

    common = {
        "dp_rank": 0,
        "engine_type": config.engine_type,
        "store_backend": backend,
        "block_size": config.block_size,
        "tenant_id": tenant_id,
    }
    registrations: dict[WorkerKey, Registration] = {}
    for fields in pools + workers:
        try:
            registration = Registration.parse(common | fields)
        except InvalidInputError as error:
            raise InvalidInputError(f"{fields['instance_id']}: {error}") from None
        if registrations.setdefault(registration.key, registration) != registration:
            raise InvalidInputError(f"instances: two of them are {registration.instance_id}")
    return list(registrations.values())


def _workers(config: ConductorConfig, instance: Instance) -> Iterator[dict[str, Any]]:
    events = config.npu_endpoint or config.endpoint
    if not is_pattern(events) and any(endpoint.kv_events_port is None for _, endpoint in instance.ranks):
        _log.warning("%s is not followed: neither npu_endpoint nor endpoint holds '*:'", instance.instance_id)
    for rank, endpoint in instance.ranks:
        url = _url(events, endpoint.ip, rank, endpoint.id, endpoint.kv_events_port)
        if url is None and (is_pattern(events) or endpoint.kv_events_port is not None):
            continue
        yield {
            "instance_id": instance.instance_id,
            "dp_rank": rank,
            "model": instance.model,
            "engine_type": instance.engine_type or config.engine_type,
            "endpoints": {"npu": url} if url else {},
            "replay_endpoint": _url(
                config.replay_endpoint, endpoint.ip, rank, endpoint.id, endpoint.kv_replay_port
            ),
        }


def _central_pool(config: ConductorConfig, backend: str, models: set[str]) -> Iterator[dict[str, Any]]:
    if not config.pool_endpoint or not models:
        return
    master = os.environ.get("KVS_MASTER_SERVICE")
    if "*" in config.pool_endpoint and not master:
        _log.warning("the pool is not followed: pool_endpoint holds '*' and KVS_MASTER_SERVICE is not set")
        return
    yield {
        "instance_id": f"{backend.lower()}-pool",
        # Events that name no model join under the pool's. Among several models that would be a guess.
        "model": min(models) if len(models) == 1 else config.model_path or "default",
        "endpoint": config.pool_endpoint.replace("*", url_host(master or "")),
    }


def _node_pools(
    config: ConductorConfig, backend: str, instances: list[Instance], engine_urls: set[str]
) -> Iterator[dict[str, Any]]:
    patterns = {
        "cpu": config.cpu_endpoint or config.endpoint,
        "disk": config.disk_endpoint or config.endpoint,
    }
    nodes = {(endpoint.ip, instance.model) for instance in instances for _, endpoint in instance.ranks}
    for ip, model in sorted(nodes):
        urls = {tier: _url(pattern, ip) for tier, pattern in patterns.items()}
        # `endpoint` is often the engine's own socket, which is no pool.
        if endpoints := {tier: url for tier, url in urls.items() if url and url not in engine_urls}:
            yield {
                "instance_id": f"{backend.lower()}-pool-{ip}-{model}",
                "model": model,
                "endpoints": endpoints,
            }


def _url(pattern: str, ip: str, rank: int = 0, own_rank: int = 0, own_port: int | None = None) -> str | None:
    """Ranks count up from the pattern's port, or from `own_port`, which is that of `own_rank`."""
    if not is_pattern(pattern):
        if own_port is None:
            return None
        pattern = f"tcp://*:{own_port}"
    scheme, base = pattern.split("*:")
    if not base.isdecimal():
        raise InvalidInputError(f"the pattern {pattern} must end in a port")
    port = int(base) + rank if own_port is None else own_port + rank - own_rank
    if not 1 <= port <= 65535:
        _log.warning("%s is skipped for rank %d on %s: port %d is outside 1-65535", pattern, rank, ip, port)
        return None
    return f"{scheme}{url_host(ip)}:{port}"
