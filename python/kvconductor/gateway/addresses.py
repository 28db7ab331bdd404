"""From a URL to the engines behind it: one for each address of its host."""

import asyncio
import ipaddress
import socket
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self
from urllib.parse import urlsplit

from kvconductor._common.urls import url_host
from kvconductor.errors import InvalidInputError


@dataclass(frozen=True)
class Origin:
    """Where an engine listens. `host` is as the user wrote it, and `address` is what is connected to."""

    is_tls: bool
    host: str
    address: str
    port: int
    prefix: str

    @classmethod
    def parse(cls, url: str) -> Self:
        """Takes an OpenAI client's base URL too, which ends in /v1."""
        try:
            parts = urlsplit(url.strip())
            port = parts.port
            host = (parts.hostname or "").encode("idna").decode()
        except ValueError as error:
            raise InvalidInputError(f"an engine's URL is not valid: {error}") from None
        if "@" in parts.netloc:
            raise InvalidInputError("an engine's URL must hold no password; use --engine-api-key")
        is_plain = parts.path.isascii() and " " not in parts.path and not (parts.query or parts.fragment)
        if parts.scheme not in ("http", "https") or not host or not is_plain:
            raise InvalidInputError(f"{url}: an engine's URL looks like http://HOST:PORT")
        is_tls = parts.scheme == "https"
        prefix = parts.path.rstrip("/").removesuffix("/v1")
        return cls(is_tls, host, host, port or (443 if is_tls else 80), prefix)

    @cached_property
    def name(self) -> str:
        return f"{url_host(self.address)}:{self.port}{self.prefix}"

    @property
    def url(self) -> str:
        return f"{'https' if self.is_tls else 'http'}://{self.name}"

    @property
    def given_url(self) -> str:
        return replace(self, address=self.host).url

    @property
    def host_header(self) -> str:
        return f"{url_host(self.host)}:{self.port}"

    @property
    def is_fixed(self) -> bool:
        """Whether its host is an address, and so needs no second look-up."""
        try:
            ipaddress.ip_address(self.host)
        except ValueError:
            return False
        return True

    async def resolve(self) -> list[Self]:
        """Raises OSError if the name is unknown."""
        found = await asyncio.to_thread(socket.getaddrinfo, self.host, self.port, type=socket.SOCK_STREAM)
        # A host with both families would count as two engines.
        ipv4 = [entry for entry in found if entry[0] == socket.AF_INET]
        addresses = {str(entry[4][0]) for entry in ipv4 or found}
        return [replace(self, address=address) for address in sorted(addresses)]


def is_own_machine(host: str) -> bool:
    """Whether `host` means a different machine to everyone who says it."""
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return host in ("*", "localhost")
    return address.is_loopback or address.is_unspecified
