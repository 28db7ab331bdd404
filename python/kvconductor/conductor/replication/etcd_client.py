"""Requests to etcd's JSON gateway, with signing in and a choice among its servers."""

import socket
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import requests

from kvconductor._common.urls import url_host
from kvconductor.errors import InvalidInputError, UnavailableError
from kvconductor.settings import Settings

TIMEOUT_SECS = 2


class EtcdClient:
    """For one thread at a time."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._urls = [_checked_url(url.strip()) for url in (settings.etcd or "").split(",")]  # best first
        self._tokens: dict[str, str] = {}  # by URL
        self._session = direct_session(settings.etcd_ca_certs)
        if certificate := settings.etcd_certfile:
            self._session.cert = (str(certificate), str(settings.etcd_keyfile or certificate))

    def close(self) -> None:
        self._session.close()

    def post(self, route: str, request: dict[str, Any]) -> dict[str, Any]:
        """Raises UnavailableError if no server does as asked."""
        faults = []
        for url in self._urls:
            try:
                reply = self._post_signed_in(url, route, request)
            except (OSError, KeyError) as error:
                faults.append(f"{url}: {error}")
            else:
                self._urls.sort(key=lambda other: other != url)
                return reply
        raise UnavailableError(f"etcd is unavailable ({'; '.join(faults)})")

    def local_address(self) -> str:
        """This host's address on the way to etcd. Connecting a datagram socket sends nothing."""
        server = urlsplit(self._urls[0])
        try:
            family, *_, address = socket.getaddrinfo(server.hostname, server.port, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(address)
                return str(probe.getsockname()[0])
        except OSError as error:
            raise UnavailableError(f"etcd is unavailable ({self._urls[0]}: {error})") from None

    def _post_signed_in(self, url: str, route: str, request: dict[str, Any]) -> dict[str, Any]:
        user, password = self._settings.etcd_user, self._settings.etcd_password
        if password is None:
            return self._post(url, route, request)
        if url in self._tokens:
            try:
                return self._post(url, route, request)
            except requests.HTTPError as error:
                if "auth" not in str(error):  # else the token has expired
                    raise
                del self._tokens[url]
        credentials = {"name": user, "password": password.get_secret_value()}
        self._tokens[url] = self._post(url, "/auth/authenticate", credentials)["token"]
        return self._post(url, route, request)

    def _post(self, url: str, route: str, request: dict[str, Any]) -> dict[str, Any]:
        headers = {"Authorization": self._tokens[url]} if url in self._tokens else {}
        reply = self._session.post(
            f"{url}/v3{route}", json=request, headers=headers, timeout=TIMEOUT_SECS, allow_redirects=False
        )
        if reply.status_code != HTTPStatus.OK:
            hint = "; etcd_certfile must have no Common Name" if "CommonName" in reply.text else ""
            raise requests.HTTPError(f"{reply.status_code} {reply.text.strip()[:300]}{hint}")
        return dict(reply.json())


def _checked_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        port = parts.port or 2379
    except ValueError as error:
        raise InvalidInputError(f"etcd: {error}") from None
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
        raise InvalidInputError("etcd: must be http://HOST:PORT or https://HOST:PORT, without credentials")
    return f"{parts.scheme}://{url_host(parts.hostname)}:{port}"


def direct_session(ca_certs: Path | None) -> requests.Session:
    """The environment's proxy must not see the credentials, nor its CA bundle replace the one given."""
    session = requests.Session()
    session.trust_env = False
    session.verify = str(ca_certs) if ca_certs else True
    return session
