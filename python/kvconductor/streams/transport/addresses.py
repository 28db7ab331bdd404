"""ZMQ URLs, and binding one without harm to whatever else is there."""

import errno
import ipaddress
import socket
from pathlib import Path

import zmq

from kvconductor._common.urls import url_host
from kvconductor.errors import InvalidInputError


class AddressInUseError(InvalidInputError):
    """libzmq closes in the background, so an address that was just given up may be free in a moment."""


def numeric(url: str) -> str | None:
    """The URL with its address in the shortest form, or None if it has a host name."""
    if url.startswith("ipc://"):
        return url
    try:
        return at(str(ipaddress.ip_address(host_of(url))), url)
    except ValueError:
        return None


def host_of(url: str) -> str:
    return url.removeprefix("tcp://").rpartition(":")[0].strip("[]")


def at(address: str, url: str) -> str:
    """The URL with `address` in place of its host."""
    return f"tcp://{url_host(address)}:{int(url.rpartition(':')[2])}"


def bind(subscriber: zmq.Socket[bytes], url: str) -> None:
    try:
        if url.startswith("ipc://"):
            _check_unused(Path(url.removeprefix("ipc://")))
        subscriber.bind(url)
    except (OSError, zmq.ZMQError) as error:
        refusal = AddressInUseError if error.errno == errno.EADDRINUSE else InvalidInputError
        raise refusal(f"bind: cannot bind {url}: {error.strerror}") from None


def _check_unused(path: Path) -> None:
    """libzmq deletes whatever is at the path. Only a socket that nobody listens on may go."""
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if probe.connect_ex(str(path)) != errno.ECONNREFUSED:
                raise OSError(errno.EADDRINUSE, "Address already in use")
    elif path.exists() or path.is_symlink():
        raise OSError(errno.EEXIST, "a file that is no socket is there")
