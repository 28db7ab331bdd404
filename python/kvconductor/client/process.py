"""`kvconductor serve` as a child process."""

import atexit
import os
import select
import ssl
import subprocess
import sys
import time
from collections.abc import Mapping
from typing import Self

from kvconductor.client.blocking import Client
from kvconductor.errors import UnavailableError

_POLL_SECS = 0.01
_STOP_SECS = 60
_LOOPBACK_OF = {"//0.0.0.0:": "//127.0.0.1:", "//[::]:": "//[::1]:"}


class ServerProcess:
    """A server that stops with its `with` block, with `stop()`, or when this interpreter exits."""

    url: str

    def __init__(self, flags: list[str], env: Mapping[str, str]) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-m", "kvconductor", "serve", *flags], env=env, stdout=subprocess.PIPE, text=True
        )
        atexit.register(self.stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Lets open requests finish, and the state be saved."""
        atexit.unregister(self.stop)
        with self.process:
            self.process.terminate()
            try:
                self.process.wait(_STOP_SECS)
            finally:
                self.process.kill()


def start_server(
    *, timeout: float = 60, env: Mapping[str, str] | None = None, **settings: object
) -> ServerProcess:
    """Starts `kvconductor serve` and returns when it is ready, or raises UnavailableError.

    `settings` are its flags with underscores; `port=0` takes a free port. `env` replaces the inherited
    environment. The server logs to this process's standard error.
    """
    variables = dict(os.environ if env is None else env)
    flags = []
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if value is None:
            continue
        if name in ("token", "etcd_password"):  # every user of the machine can read a command line
            variables[f"KVCONDUCTOR_{name.upper()}"] = str(value)
        elif isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            flags.append(f"--{flag}={value}")
    server = ServerProcess(flags, variables)
    try:
        deadline = time.monotonic() + timeout
        server.url = _read_url(server.process, deadline)
        _wait_until_ready(server, deadline)
    except BaseException:
        server.stop()
        raise
    return server


def _read_url(process: subprocess.Popen[str], deadline: float) -> str:
    """Asking the port instead could reach whoever else has it."""
    assert process.stdout is not None
    output = select.poll()  # `select.select` cannot take a descriptor above 1,023
    output.register(process.stdout, select.POLLIN)
    while not (output.poll(_POLL_SECS * 1000) and (line := process.stdout.readline())):
        _check_on(process, deadline)
    url = line.split()[-1]
    for wildcard, loopback in _LOOPBACK_OF.items():
        url = url.replace(wildcard, loopback)
    return url


def _wait_until_ready(server: ServerProcess, deadline: float) -> None:
    # The port is our own child's and no token is sent, so whose name is on the certificate is no matter.
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    with Client(server.url, token="", tls=tls, timeout=1) as client:
        while not client.ready():
            _check_on(server.process, deadline)
            time.sleep(_POLL_SECS)


def _check_on(process: subprocess.Popen[str], deadline: float) -> None:
    if process.poll() is not None:
        raise UnavailableError(
            f"the server exited with status {process.returncode}; its standard error says why"
        )
    if time.monotonic() > deadline:
        raise UnavailableError("the server was not ready in time")
