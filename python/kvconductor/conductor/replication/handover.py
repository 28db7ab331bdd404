"""A replica takes a peer's snapshot, and goes on from it without a gap.

Its own streams stand by from before it asks. So each batch is in the snapshot or has been kept, whatever the
engines' replay buffers still hold.
"""

import logging
import threading
import time
from concurrent.futures import Future, wait

import requests

from kvconductor._core import SnapshotError
from kvconductor.conductor.registry import Registry
from kvconductor.conductor.replication.etcd_client import direct_session
from kvconductor.conductor.state import State
from kvconductor.settings import Settings

_log = logging.getLogger(__name__)

_CONNECT_SECS = 2
_FROZEN_SECS = 4  # a peer that does not answer for this long is given up
_CATCH_UP_SECS = 10
_DOWNLOAD_SECS = 60
_POLL_SECS = 0.05


def take_over(settings: Settings, registry: Registry, state: State, peers: list[str]) -> str | None:
    """Returns the peer whose snapshot was restored."""
    with state.awaiting_a_peer(), registry.standing_by():
        deadline = time.monotonic() + _CONNECT_SECS
        while registry.is_connecting() and time.monotonic() < deadline:
            time.sleep(0.01)
        for url in peers:
            peer = _Peer(settings, url)
            try:
                connected_by = _wait_until_caught_up(peer, registry)
                state.restore_from_a_peer(peer.snapshot(), connected_by)
            except (requests.RequestException, SnapshotError) as error:
                _log.warning("no snapshot from the replica %s: %s", url, error)
            else:
                _log.info("took the snapshot of the replica %s", url)
                return url
    return None


def _wait_until_caught_up(peer: _Peer, registry: Registry) -> float:
    """Waits until the peer has applied what was sent before we subscribed. Returns when it last looked.

    A stream that has sent us nothing gives no number to wait for. There the peer must be at rest.
    """
    deadline = time.monotonic() + _CATCH_UP_SECS
    before: dict[tuple[str, int, str], int] = {}
    while True:
        looked_at, needed = time.monotonic(), registry.needed_positions()
        reached, is_behind = {}, False
        for stream in peer.get("/streams", _FROZEN_SECS).json()["streams"]:
            name = stream["instance_id"], stream["dp_rank"], stream["endpoint"]
            if name not in needed or stream["state"] not in ("live", "replaying"):
                continue
            reached[name] = last = -1 if stream["last_seq"] is None else stream["last_seq"]
            if (number := needed[name]) is None:
                is_behind |= last != before.get(name) or (
                    stream["state"] == "live" and stream["lag_seconds"] > 0
                )
            else:
                is_behind |= last < number
        if not is_behind:
            return looked_at
        if time.monotonic() > deadline:
            _log.warning("the replica %s is still behind, so some streams will have a gap", peer.url)
            return looked_at
        before = reached
        time.sleep(max(_POLL_SECS, time.monotonic() - looked_at))


class _Peer:
    def __init__(self, settings: Settings, url: str) -> None:
        self.url = url
        self._settings = settings

    def get(self, route: str, timeout: float) -> requests.Response:
        token = self._settings.token
        headers = {"Authorization": f"Bearer {token.get_secret_value()}"} if token else {}
        with direct_session(self._settings.ssl_ca_certs) as session:
            reply = session.get(self.url + route, headers=headers, timeout=timeout, allow_redirects=False)
        reply.raise_for_status()
        return reply

    def snapshot(self) -> bytes:
        """A large one takes long to make, so it is `/health` that tells a busy peer from a frozen one."""
        download: Future[bytes] = Future()

        def fetch() -> None:
            try:
                download.set_result(self.get("/snapshot", _DOWNLOAD_SECS).content)
            except Exception as error:
                download.set_exception(error)

        threading.Thread(target=fetch, name="kvconductor-handover", daemon=True).start()
        deadline = time.monotonic() + _DOWNLOAD_SECS
        while not wait([download], timeout=0.5).done:
            if time.monotonic() > deadline:
                raise requests.Timeout(f"the download took over {_DOWNLOAD_SECS} s")
            self.get("/health", _FROZEN_SECS)
        return download.result()
