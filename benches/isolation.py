"""Dynamo listens on every interface and has no authentication, so the run gets a network of its own."""

import fcntl
import os
import socket
import struct
import sys
from pathlib import Path

_OUTER = "BENCHES_OUTER_NETWORK"
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1


def enter_private_network() -> None:
    """Starts this command again in a namespace that has only loopback, unless it is there already."""
    network = str(Path("/proc/self/ns/net").readlink())
    if os.environ.setdefault(_OUTER, network) == network:
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", sys.executable, *sys.orig_argv[1:]])
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
