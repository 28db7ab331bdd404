"""What a group of replicas keeps in etcd."""

import base64
import secrets
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

import requests
from etcd3gw.client import Etcd3Client
from etcd3gw.exceptions import Etcd3Exception
from etcd3gw.lease import Lease

from kvconductor._common.registration import Registration, WorkerKey
from kvconductor.errors import InvalidInputError, UnavailableError
from kvconductor.settings import Settings

TIMEOUT_SECS = 2
LEASE_SECS = 6


class Version(NamedTuple):
    """One small read that tells whether there is news."""

    generation: bytes | None  # written once, so another one means that etcd has lost its data
    revision: int | None  # of a key that every change of a registration writes too


class Etcd:
    """Under the prefix: `registrations/ID/RANK`, `replicas/URL` (leased), and the two keys of `Version`.

    For one thread at a time. Every method raises UnavailableError if no server does as asked.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._clients = [_client(url.strip(), settings) for url in (settings.etcd or "").split(",")]
        prefix = settings.etcd_prefix.rstrip("/")
        self._version = f"{prefix}/version/"
        self._changed, self._generation = self._version + "changed", self._version + "generation"
        self._registrations = f"{prefix}/registrations/"
        self._replicas = f"{prefix}/replicas/"
        self._lease: int | None = None

    def close(self) -> None:
        for client in self._clients:
            client.session.close()

    def version(self) -> Version:
        generation = revision = None
        for value, about in self._ask(lambda client: client.get_prefix(self._version)):
            if about["key"] == self._generation.encode():
                generation = value
            else:
                revision = int(about["mod_revision"])
        return Version(generation, revision)

    def found(self) -> None:
        """Begins a generation, unless another replica has."""
        self._ask(lambda client: client.create(self._generation, secrets.token_hex(16)))

    def registrations(self) -> list[bytes]:
        return self._values(self._registrations)

    def write(self, changes: dict[WorkerKey, Registration | None]) -> None:
        """In one transaction; None deletes."""
        operations: list[dict[str, Any]] = [{"request_put": {"key": _encoded(self._changed)}}]
        for (instance_id, dp_rank), registration in changes.items():
            key = _encoded(f"{self._registrations}{quote(instance_id, safe='')}/{dp_rank}")
            if registration is None:
                operations.append({"request_delete_range": {"key": key}})
            else:
                text = registration.model_dump_json(by_alias=True, exclude_none=True)
                operations.append({"request_put": {"key": key, "value": _encoded(text)}})
        self._ask(lambda client: client.transaction({"success": operations}))

    def replicas(self) -> list[str]:
        return [url.decode(errors="replace") for url in self._values(self._replicas)]

    def announce(self, url: str) -> None:
        """Lists this replica for another LEASE_SECS."""

        def renew(client: Etcd3Client) -> None:
            if self._lease is None or Lease(self._lease, client).refresh() <= 0:
                lease = client.lease(LEASE_SECS)
                client.put(self._replicas + url, url, lease)
                self._lease = lease.id

        self._ask(renew)

    def withdraw(self) -> None:
        if (lease := self._lease) is not None:
            self._ask(lambda client: Lease(lease, client).revoke())

    def local_address(self) -> str:
        """This host's address on the way to etcd. Connecting a datagram socket sends nothing."""
        client = self._clients[0]
        try:
            family, *_, address = socket.getaddrinfo(client.host, client.port, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(address)
                return str(probe.getsockname()[0])
        except OSError as error:
            raise UnavailableError(f"etcd is unavailable ({client.base_url}: {error})") from None

    def _values(self, prefix: str) -> list[bytes]:
        return [value for value, _ in self._ask(lambda client: client.get_prefix(prefix))]

    def _ask[T](self, request: Callable[[Etcd3Client], T]) -> T:
        faults = []
        for client in self._clients:
            try:
                answer = self._ask_signed_in(client, request)
            except (Etcd3Exception, OSError, KeyError) as error:
                faults.append(f"{client.base_url}: {getattr(error, 'detail_text', None) or repr(error)}")
            else:
                self._clients.sort(key=lambda other: other is not client)
                return answer
        raise UnavailableError(f"etcd is unavailable ({'; '.join(faults)})")

    def _ask_signed_in[T](self, client: Etcd3Client, request: Callable[[Etcd3Client], T]) -> T:
        user, password = self._settings.etcd_user, self._settings.etcd_password
        if password is None:
            return request(client)
        if "Authorization" in client.session.headers:
            try:
                return request(client)
            except Etcd3Exception as error:
                if "auth" not in (error.detail_text or ""):  # else the token has expired
                    raise
                del client.session.headers["Authorization"]
        credentials = {"name": user, "password": password.get_secret_value()}
        token = client.post(client.get_url("/auth/authenticate"), json=credentials)["token"]
        client.session.headers["Authorization"] = token
        return request(client)


def _encoded(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def _client(url: str, settings: Settings) -> Etcd3Client:
    try:
        parts = urlsplit(url)
        port = parts.port or 2379
    except ValueError as error:
        raise InvalidInputError(f"etcd: {error}") from None
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
        raise InvalidInputError("etcd: must be http://HOST:PORT or https://HOST:PORT, without credentials")
    session = direct_session(settings.etcd_ca_certs)
    if certificate := settings.etcd_certfile:
        session.cert = (str(certificate), str(settings.etcd_keyfile or certificate))
    return Etcd3Client(
        parts.hostname, port, parts.scheme, timeout=TIMEOUT_SECS, api_path="/v3/", session=session
    )


def direct_session(ca_certs: Path | None) -> requests.Session:
    """The environment's proxy must not see the credentials, nor its CA bundle replace the one given."""
    session = requests.Session()
    session.trust_env = False
    session.verify = str(ca_certs) if ca_certs else True
    return session
