"""A new replica takes a peer's snapshot, and goes on from it without a gap."""

import logging
import time

import requests

from kvconductor._common.registration import Registration, WorkerKey
from kvconductor._core import SnapshotError
from kvconductor.conductor.registry import Registry
from kvconductor.conductor.replication.etcd import TIMEOUT_SECS, direct_session
from kvconductor.errors import InvalidInputError
from kvconductor.settings import Settings
from kvconductor.streams.transport.link import Link

_log = logging.getLogger(__name__)

_CONNECT_SECS = 2
# For the subscriptions to reach the publishers, and the peer to apply what was sent before them.
_OVERLAP_SECS = 1
_DOWNLOAD_SECS = 60


def take_over(
    settings: Settings, registry: Registry, peers: list[str], registrations: list[Registration]
) -> bool:
    """Says whether a peer's snapshot was restored.

    Subscribing comes first, so each batch is in the snapshot or waits in a socket, whatever the engines'
    replay buffers still hold.
    """
    links = registry.loop.call(lambda: _subscribe(registry, registrations))
    everyone = [link for own in links.values() for link in own]
    used: set[Link] = set()
    try:
        deadline = time.monotonic() + _CONNECT_SECS
        while time.monotonic() < deadline and any(link.connected_at is None for link in everyone):
            time.sleep(0.01)
        connected_by = time.monotonic()
        time.sleep(_OVERLAP_SECS)
        for peer in peers:
            try:
                used = _restore(registry, _download(settings, peer), links, connected_by)
            except (requests.RequestException, SnapshotError) as error:
                _log.warning("no snapshot from the replica %s: %s", peer, error)
            else:
                _log.info("took the snapshot of the replica %s", peer)
                return True
        return False
    finally:
        registry.loop.call(lambda: _close(set(everyone) - used))


def _subscribe(registry: Registry, registrations: list[Registration]) -> dict[WorkerKey, list[Link]]:
    links = {}
    for registration in registrations:
        try:
            registry.check(registration)
        except InvalidInputError:  # said when it is restored or added
            continue
        links[registration.key] = list(registry.open_links(registration).values())
    return links


def _download(settings: Settings, peer: str) -> bytes:
    headers = {"Authorization": f"Bearer {settings.token.get_secret_value()}"} if settings.token else {}
    with direct_session(settings.ssl_ca_certs) as session:
        reply = session.get(
            f"{peer}/snapshot", headers=headers, timeout=(TIMEOUT_SECS, _DOWNLOAD_SECS), allow_redirects=False
        )
    reply.raise_for_status()
    return reply.content


def _restore(
    registry: Registry, snapshot: bytes, links: dict[WorkerKey, list[Link]], connected_by: float
) -> set[Link]:
    """Returns the links that now belong to streams."""

    def restore() -> set[Link]:
        early = {
            key: [link for link in own if link.connected_at is not None and link.connected_at <= connected_by]
            for key, own in links.items()
        }
        registry.restore(snapshot, early)
        return {stream.link for member in registry.members.all() for stream in member.streams}

    return registry.loop.call(restore)


def _close(links: set[Link]) -> None:
    for link in links:
        link.close()
