"""What a group of replicas keeps in etcd, and one replica's copy of it.

PREFIX/registrations/ID/RANK   a body of `/register`, with its stamp
PREFIX/removed/DAY/ID/RANK     the stamp of an unregistration, for a week
PREFIX/version/generation      see `EtcdVersion`
PREFIX/version/changed         written with each change, so that one small read tells whether there is news
PREFIX/replicas/URL            a replica that is ready, for as long as it renews its lease
PREFIX/offers/URL              what its snapshot would hold, under the same lease
"""

import base64
import json
import logging
import secrets
import time
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from pydantic import ValidationError

from kvconductor._common.registration import Registration, WorkerKey
from kvconductor.conductor.changes import MOST_REMEMBERED_REMOVALS, EtcdVersion, Registered, Unregistered
from kvconductor.conductor.replication.etcd_client import EtcdClient
from kvconductor.conductor.replication.offers import Offer
from kvconductor.errors import UnavailableError, describe_faults
from kvconductor.settings import Settings

_log = logging.getLogger(__name__)

LEASE_SECS = 6
MOST_CHANGES_A_WRITE = 60  # etcd takes 128 operations in a transaction, and a removal is two
# Begins the name of a generation whose founder kept stamps.
STAMPED = "stamped-"
_REMOVALS_KEPT_DAYS = 7


class Etcd:
    """For one thread at a time. Every method raises UnavailableError if no server does as asked."""

    def __init__(self, settings: Settings) -> None:
        self.client = EtcdClient(settings)
        self._prefix = settings.etcd_prefix.rstrip("/")
        self._lease: int | None = None
        self._offered: Offer | None = None
        self.forget()

    def forget(self) -> None:
        """The next `refresh` reads everything."""
        self.version = EtcdVersion(revision=-1)
        self.registrations: dict[WorkerKey, Registered] = {}
        self.removals: dict[WorkerKey, Unregistered] = {}  # the caller clears those that it has dealt with
        self._revisions: dict[str, int] = {}  # of each key under `registrations/`, readable or not

    def refresh(self) -> bool:
        """Brings the copy up to date, and says whether there was news."""
        if _version(self.client.post("/kv/range", self._under("version/"))) == self.version:
            return False
        if not self._read_news():
            self.forget()
            self._read_news()
        return True

    def begin_generation(self) -> None:
        """Unless another replica has, since the last `refresh`."""
        put = self._put("version/generation", STAMPED + secrets.token_hex(16))
        self.client.post("/kv/txn", {"compare": [self._is_same_generation()], "success": [put]})

    def write(self, changes: Sequence[Registered | Unregistered]) -> int | None:
        """All, and returns their revision; or none, if the copy is out of date about one of those workers."""
        today = int(time.time() // 86_400)
        expired = {
            "key": self._key("removed/"),
            "range_end": self._key(f"removed/{today - _REMOVALS_KEPT_DAYS}"),
        }
        conditions = [self._is_same_generation()]
        operations = [self._put("version/changed", ""), {"request_delete_range": expired}]
        for change in changes:
            key = self._registration_key(change.key)
            conditions.append({"key": key, "target": "MOD", "mod_revision": self._revisions.get(key, 0)})
            if isinstance(change, Registered):
                text = json.dumps(change.registration.body() | {"stamp": change.stamp})
                operations.append(self._put(f"registrations/{_name(change.key)}", text))
            else:
                operations.append({"request_delete_range": {"key": key}})
                operations.append(self._put(f"removed/{today}/{_name(change.key)}", change.model_dump_json()))
        reply = self.client.post("/kv/txn", {"compare": conditions, "success": operations})
        if not reply.get("succeeded"):
            return None
        revision = int(reply["header"]["revision"])
        for change in changes:
            if isinstance(change, Registered):
                self.registrations[change.key] = change
                self._revisions[self._registration_key(change.key)] = revision
            else:
                self._note_removal(change)
        return revision

    def replicas(self) -> dict[str, Offer]:
        """By URL. One of an earlier release makes no offer, and passes for one that has missed nothing."""
        replicas, offers = self._ranges(self._under("replicas/"), self._under("offers/"))
        by_key = {entry["key"]: _value(entry) for entry in offers.get("kvs", ())}
        urls = [_value(entry).decode(errors="replace") for entry in replicas.get("kvs", ())]
        return {url: Offer.parse(by_key.get(self._key(f"offers/{url}"), b"{}")) for url in urls}

    def announce(self, url: str, offer: Offer, *, renew: bool) -> None:
        """Lists this replica, until LEASE_SECS after the last call that renews."""
        if renew and self._lease is not None:
            reply = self.client.post("/lease/keepalive", {"ID": self._lease})
            if int(reply.get("result", {}).get("TTL", 0)) <= 0:
                self._lease = None
        if self._lease is not None and offer == self._offered:
            return
        lease, self._lease = self._lease, None  # a failure may mean that it is void
        lease = lease or int(self.client.post("/lease/grant", {"TTL": LEASE_SECS})["ID"])
        values = {f"replicas/{url}": url, f"offers/{url}": offer.model_dump_json()}
        self.client.post("/kv/txn", {"success": [self._put(*each, lease=lease) for each in values.items()]})
        self._lease, self._offered = lease, offer

    def withdraw(self) -> None:
        if self._lease is not None:
            self.client.post("/kv/lease/revoke", {"ID": self._lease})

    def _read_news(self) -> bool:
        """Says whether the copy is whole now. It is not if etcd lost data, or a key was deleted by hand."""
        newer = {"min_mod_revision": self.version.revision + 1}
        latest_first = {"sort_target": "MOD", "sort_order": "DESCEND", "limit": MOST_REMEMBERED_REMOVALS}
        versions, registrations, removals = self._ranges(
            self._under("version/"),
            self._under("registrations/") | newer,
            self._under("removed/") | newer | latest_first,
        )
        before, self.version = self.version, _version(versions)
        for entry in reversed(removals.get("kvs", ())):
            if removal := _parse_removal(_value(entry)):
                self._note_removal(removal)
        is_readable = True
        for entry in registrations.get("kvs", ()):
            self._revisions[entry["key"]] = int(entry["mod_revision"])
            if registered := _parse_registration(_value(entry)):
                self.registrations[registered.key] = registered
            else:
                is_readable = False
        return before.revision < 0 or (
            is_readable
            and before.generation == self.version.generation
            and before.revision <= self.version.revision
            and int(registrations.get("count", 0)) == len(self._revisions)
        )

    def _note_removal(self, removal: Unregistered) -> None:
        self.removals[removal.key] = removal
        self.registrations.pop(removal.key, None)
        self._revisions.pop(self._registration_key(removal.key), None)

    def _ranges(self, *ranges: dict[str, Any]) -> list[dict[str, Any]]:
        """Reads them at one revision."""
        reply = self.client.post("/kv/txn", {"success": [{"request_range": each} for each in ranges]})
        if len(responses := reply.get("responses", ())) != len(ranges):
            raise UnavailableError("etcd is unavailable (its reply is incomplete)")
        return [response["response_range"] for response in responses]

    def _is_same_generation(self) -> dict[str, Any]:
        key, generation = self._key("version/generation"), self.version.generation
        if generation is None:
            return {"key": key, "target": "MOD", "mod_revision": 0}
        return {"key": key, "target": "VALUE", "value": _encoded(generation)}

    def _put(self, name: str, value: str, lease: int = 0) -> dict[str, Any]:
        return {"request_put": {"key": self._key(name), "value": _encoded(value), "lease": lease}}

    def _under(self, folder: str) -> dict[str, Any]:
        return {"key": self._key(folder), "range_end": self._key(folder[:-1] + "0")}  # "0" follows "/"

    def _registration_key(self, key: WorkerKey) -> str:
        return self._key(f"registrations/{_name(key)}")

    def _key(self, name: str) -> str:
        return _encoded(f"{self._prefix}/{name}")


def _name(key: WorkerKey) -> str:
    return f"{quote(key[0], safe='')}/{key[1]}"


def _encoded(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def _value(entry: dict[str, Any]) -> bytes:
    return base64.b64decode(entry.get("value", ""))


def _version(reply: dict[str, Any]) -> EtcdVersion:
    version = EtcdVersion()
    for entry in reply.get("kvs", ()):
        if base64.b64decode(entry["key"]).endswith(b"/generation"):
            version.generation = _value(entry).decode(errors="replace")
        else:
            version.revision = int(entry["mod_revision"])
    return version


def _parse_registration(text: bytes) -> Registered | None:
    try:
        registration = Registration.model_validate_json(text)
        return Registered(registration=registration, stamp=json.loads(text).get("stamp", 0))
    except ValidationError as error:
        _log.error("a registration in etcd is unreadable: %s", describe_faults(error.errors()))
        return None


def _parse_removal(text: bytes) -> Unregistered | None:
    try:
        return Unregistered.model_validate_json(text)
    except ValidationError as error:
        _log.error("a removal in etcd is unreadable: %s", describe_faults(error.errors()))
        return None
