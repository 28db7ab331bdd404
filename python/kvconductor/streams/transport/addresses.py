"""Host names and bind addresses, which libzmq handles in ways that we cannot afford."""

import errno
import ipaddress
import socket
import time
from pathlib import Path

import zmq

from kvconductor._common.registration import url_host
from kvconductor.errors import InvalidInputError

_REBIND_SECS = 0.2


def numeric(url: str) -> str | None:
    """The URL with its address in the shortest form, or None if it has a host name."""
    if url.startswith("ipc://"):
        return url
    try:
        return _tcp_url(str(ipaddress.ip_address(_host(url))), url)
    except ValueError:
        return None


def resolve(url: str, attempt: int) -> str | None:
    """Successive attempts go through a name's addresses, IPv4 first. It blocks.

    libzmq would try only one, and look it up on the thread that receives for every stream.
    """
    if known := numeric(url):
        return known
    try:
        found = socket.getaddrinfo(_host(url), None, type=socket.SOCK_STREAM)
    except OSError, UnicodeError:
        return None
    addresses = sorted({(family, str(address[0])) for family, *_, address in found})
    return _tcp_url(addresses[attempt % len(addresses)][1], url)


def bind(subscriber: zmq.Socket[bytes], url: str) -> None:
    deadline = time.monotonic() + _REBIND_SECS
    while True:
        try:
            if url.startswith("ipc://"):
                _check_unused(Path(url.removeprefix("ipc://")))
            subscriber.bind(url)
            return
        except (OSError, zmq.ZMQError) as error:
            # libzmq closes in the background, so an address that we have just given up may still be taken.
            if error.errno != errno.EADDRINUSE or time.monotonic() > deadline:
                raise InvalidInputError(f"bind: cannot bind {url}: {error.strerror}") from None
            time.sleep(0.005)


def _check_unused(path: Path) -> None:
    """libzmq deletes whatever is at the path. Only a socket that nobody listens on may go."""
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if probe.connect_ex(str(path)) != errno.ECONNREFUSED:
                raise OSError(errno.EADDRINUSE, "Address already in use")
    elif path.exists() or path.is_symlink():
        raise OSError(errno.EEXIST, "a file that is no socket is there")


def _host(url: str) -> str:
    return url.removeprefix("tcp://").rpartition(":")[0].strip("[]")


def _tcp_url(address: str, url: str) -> str:
    return f"tcp://{url_host(address)}:{int(url.rpartition(':')[2])}"
