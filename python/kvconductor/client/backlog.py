"""The events that one replica has missed, while another took them."""

import json
import logging
import os
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from kvconductor._common.arguments import events_body
from kvconductor.client.address import JSON_HEADER, Address, Request
from kvconductor.client.connections import exchange_once
from kvconductor.errors import InvalidInputError, LimitExceededError, UnknownInstanceError

log = logging.getLogger(__name__)

MAX_BYTES = 16 << 20
_RETRY_SECS = 0.1
# A replica learns of a registration from etcd, a moment after the replica that took it.
_REGISTRATION_DELAY_SECS = 10
_REFUSED = (InvalidInputError.http_status, LimitExceededError.http_status)

type _Target = tuple[str, str | None, str | None]  # an instance, with the batch's model and tenant


@dataclass(eq=False)
class _Batch:
    body: bytes
    missed_at: float = field(default_factory=time.monotonic)


class Backlog:
    """A thread sends them in order, as soon as it can. A batch that arrives twice does no harm.

    A replica that missed a removal would report blocks that are gone. So a batch that must be given up is
    replaced by clearing the ranks that it names.
    """

    def __init__(self, address: Address, timeout: float) -> None:
        self._address = address
        self._timeout = timeout
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._to_clear: dict[_Target, set[int]] = {}  # comes before every batch
        self._batches: deque[_Batch] = deque()
        self._bytes = 0
        self._sender: threading.Thread | None = None
        self._closed = False

    def is_pending(self) -> bool:
        return self._sender is not None and self._pid == os.getpid()

    def add(self, body: bytes) -> None:
        if self._pid != os.getpid():
            self._reset()  # the parent sends what it had
        with self._lock:
            self._batches.append(_Batch(body))
            self._bytes += len(body)
            while self._bytes > MAX_BYTES:
                self._clear_instead(self._pop())
            if self._sender is None:
                log.warning("%s has missed events; it gets no queries until it has them", self._address.url)
                self._sender = threading.Thread(
                    target=self._send_all, name="kvconductor-backlog", daemon=True
                )
                self._sender.start()

    def forget(self, instance_id: str, dp_rank: int) -> None:
        """Late events must not bring back a worker that has been unregistered since."""
        if not self.is_pending():
            return
        with self._lock:
            for target, ranks in self._to_clear.items():
                if target[0] == instance_id:
                    ranks.discard(dp_rank)
            for batch in self._batches:
                if (fields := json.loads(batch.body))["instance_id"] == instance_id:
                    fields["events"] = [event for event in fields["events"] if _rank(event) != dp_rank]
                    batch.body = json.dumps(fields).encode()
            self._bytes = sum(len(batch.body) for batch in self._batches)

    def wait(self, deadline: float) -> None:
        if (sender := self._sender) and self.is_pending():
            sender.join(max(deadline - time.monotonic(), 0))

    def close(self) -> None:
        if self.is_pending() and not self._closed:
            log.warning("%s never got some events; restart it to take another's state", self._address.url)
        self._closed = True

    def _pop(self) -> _Batch:
        self._bytes -= len(self._batches[0].body)
        return self._batches.popleft()

    def _clear_instead(self, batch: _Batch) -> None:
        fields = json.loads(batch.body)
        target = fields["instance_id"], fields["model_name"], fields["tenant_id"]
        self._to_clear.setdefault(target, set()).update(map(_rank, fields["events"]))

    def _send_all(self) -> None:
        while not self._closed:
            with self._lock:
                if not (self._to_clear or self._batches):
                    self._sender = None
                    log.warning("%s has the events that it had missed", self._address.url)
                    return
            try:
                if self._to_clear:
                    self._send_clear()
                else:
                    self._send_batch()
            except OSError:
                time.sleep(_RETRY_SECS)

    def _send_clear(self) -> None:
        with self._lock:
            target = next(iter(self._to_clear))
            ranks = set(self._to_clear[target])
        instance_id, model, tenant_id = target
        events = [
            {"event_type": "cleared", "dp_rank": rank, "medium": medium}
            for rank in ranks
            for medium in ("npu", "cpu", "disk")
        ]
        self._post(events_body(instance_id, events, model, tenant_id))
        with self._lock:
            self._to_clear[target] -= ranks
            if not self._to_clear[target]:
                del self._to_clear[target]

    def _send_batch(self) -> None:
        with self._lock:
            if self._to_clear:
                return
            batch = self._batches[0]
        status = self._post(batch.body)
        is_recent = time.monotonic() < batch.missed_at + _REGISTRATION_DELAY_SECS
        if status == UnknownInstanceError.http_status and is_recent:
            raise OSError("the replica does not know the instance yet")
        with self._lock:
            if self._batches and self._batches[0] is batch:
                self._pop()
                if status in _REFUSED:
                    self._clear_instead(batch)

    def _post(self, body: bytes) -> int:
        """Returns the status, or raises OSError if the replica should be asked again."""
        status = exchange_once(
            self._address, Request(b"POST", b"/events", JSON_HEADER, body), self._timeout
        ).status
        if status not in (200, UnknownInstanceError.http_status, *_REFUSED):
            raise OSError(f"status {status}")
        return status


def _rank(event: dict[str, Any]) -> int:
    nested = (event.get("data") or {}).get("dp_rank")
    return int((event.get("dp_rank") if nested is None else nested) or 0)
