"""An etcd of one member, as a real process."""

import base64
import contextlib
import shutil
import subprocess

import httpx

from tests.support.server import free_port
from tests.support.waiting import wait_until


class EtcdServer:
    def __init__(self, directory, *flags, scheme="http", tls=True):
        self.url = f"{scheme}://127.0.0.1:{free_port()}"
        self.http = httpx.Client(base_url=self.url, verify=tls, trust_env=False)
        self.directory = directory
        peers = f"http://127.0.0.1:{free_port()}"
        self._command = [
            *("etcd", "--data-dir", directory, "--initial-cluster", f"default={peers}"),
            *("--listen-client-urls", self.url, "--advertise-client-urls", self.url),
            *("--listen-peer-urls", peers, "--initial-advertise-peer-urls", peers),
            *("--heartbeat-interval", "20", "--election-timeout", "200", *flags),
        ]
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

        def healthy():
            with contextlib.suppress(httpx.TransportError):
                return self.http.get("/health").is_success

        wait_until(healthy)

    def values_under(self, folder):
        keys = {"key": f"/kvconductor/{folder}", "range_end": f"/kvconductor/{folder[:-1]}0"}
        request = {name: base64.b64encode(key.encode()).decode() for name, key in keys.items()}
        entries = self.http.post("/v3/kv/range", json=request).json().get("kvs", ())
        return {base64.b64decode(entry["value"]).decode() for entry in entries}

    def announced(self):
        """The URLs of the replicas that are ready."""
        return self.values_under("replicas/")

    def kill(self, *, lose_data=False):
        self.process.kill()
        self.process.wait()
        if lose_data:
            shutil.rmtree(self.directory)
