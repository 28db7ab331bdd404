"""Hosts in URLs, and the ZMQ URLs that a registration may give."""

import ipaddress
import re

_TCP_URL = re.compile(r"tcp://(?:\[(?P<ipv6>[\w:.%-]+)\]|\*|\w[\w.-]*):(?P<port>[0-9]{1,9})", re.ASCII)
_MAX_IPC_PATH_BYTES = 107  # sockaddr_un


def url_host(host: str) -> str:
    """A host as a URL spells it: IPv6 goes in brackets."""
    return f"[{host}]" if ":" in host and not host.startswith("[") else host


def checked_zmq_url(url: str) -> str:
    """Returns an empty URL too: MindIE-Motor's client sends those for the tiers that it does not have."""
    if url.startswith("ipc://"):
        path = url.removeprefix("ipc://")
        if not (0 < len(path.encode()) <= _MAX_IPC_PATH_BYTES and path.isprintable()) or path[0] == "*":
            raise ValueError(f"an ipc:// URL needs a path of 1 to {_MAX_IPC_PATH_BYTES} bytes")
    elif url:
        parts = _TCP_URL.fullmatch(url)
        if parts is None:
            raise ValueError("must be tcp://HOST:PORT, tcp://[IPV6]:PORT or ipc://PATH")
        if not 1 <= int(parts["port"]) <= 65535:
            raise ValueError(f"port {parts['port']} is outside 1-65535")
        if parts["ipv6"]:
            ipaddress.IPv6Address(parts["ipv6"])
    return url
