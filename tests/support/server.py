"""`kvconductor serve` as a real process."""

import itertools
import os
import random
import resource
import signal
import socket
import subprocess
import sys
import tempfile

import httpx

from tests.support.waiting import wait_until

# Below the kernel's ephemeral range, where no outgoing connection takes the port of a restarting server.
_PORTS = range(15_000, 32_000)
_candidates = itertools.islice(itertools.cycle(_PORTS), random.SystemRandom().randrange(len(_PORTS)), None)


def free_port():
    while True:
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", next(_candidates)))
            except OSError:
                continue
            return probe.getsockname()[1]


class Server:
    """A running process. Leaving its `with` block stops it."""

    def __init__(self, flags, port, env, scheme, limits):
        self.port = port
        self.url = f"{scheme}://127.0.0.1:{port}"
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115 (closed by __exit__)
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("KVCONDUCTOR_")}
        self.process = subprocess.Popen(
            [sys.executable, "-m", "kvconductor", "serve", "--port", str(port), *map(str, flags)],
            env=inherited | env,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )
        for kind, limit in limits.items():  # long before the interpreter has started
            resource.prlimit(self.process.pid, kind, limit)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        self._log.close()

    def log(self):
        """All that it has printed."""
        self._log.seek(0)
        return self._log.read()

    def wait_for(self, route):
        with httpx.Client(verify=False, trust_env=False) as http:

            def answers():
                assert self.process.poll() is None, f"the server exited:\n{self.log()}"
                try:
                    return http.get(self.url + route).status_code == 200
                except httpx.TransportError:
                    return False

            wait_until(answers, timeout=60, explain=self.log)

    def fill_the_disk(self, *, full=True):
        """No file of the process can grow, its log included. Empty files can still be made."""
        limit = 0 if full else resource.RLIM_INFINITY
        resource.prlimit(self.process.pid, resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))

    def stop(self, how=signal.SIGTERM):
        """Returns its exit status."""
        self.process.send_signal(how)
        try:
            return self.process.wait(30)
        finally:
            self.process.kill()

    def kill(self):
        return self.stop(signal.SIGKILL)


def serve(*flags, port=None, env=None, wait_for="/ready", limits=None):
    """Starts a server on loopback, and returns when the route `wait_for` answers 200 (None: at once).

    `limits` maps a `resource.RLIMIT_*` to its soft and hard limit.
    """
    scheme = "https" if "--ssl-certfile" in flags else "http"
    server = Server(flags, port or free_port(), env or {}, scheme, limits or {})
    try:
        if wait_for:
            server.wait_for(wait_for)
    except BaseException:
        server.kill()
        raise
    return server
