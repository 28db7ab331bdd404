"""Real YuanRong datasystem workers on loopback, and a client of each."""

import json
import os
import subprocess
import time
from pathlib import Path

import yr.datasystem
from remote import answer_calls
from yr.datasystem.object_client import WriteMode

INSTALLATION = Path(yr.datasystem.__file__).parent


class Cluster:
    def __init__(self):
        self.processes, self.clients = [], []

    def add_worker(self, port, metastore_port, events):
        home = Path(f"worker-{len(self.processes)}").absolute()
        home.mkdir()
        ready = home / "ready"
        flags = {
            "worker_address": f"127.0.0.1:{port}",
            "metastore_address": f"127.0.0.1:{metastore_port}",
            "start_metastore_service": json.dumps(not self.processes),
            "kv_events_config": json.dumps(events),
            "shared_memory_size_mb": 64,
            "arena_per_tenant": 1,
            "add_node_wait_time_s": 0,
            "io_thread_nice": 0,
            "ready_check_path": ready,
            "unix_domain_socket_dir": "sockets",  # relative, because a socket's path must be short
        }
        process = subprocess.Popen(
            [INSTALLATION / "datasystem_worker", *(f"--{flag}={value}" for flag, value in flags.items())],
            cwd=home,
            env=os.environ | {"LD_LIBRARY_PATH": str(INSTALLATION / "lib"), "HOME": str(home)},
            stdin=subprocess.DEVNULL,
        )
        self.processes.append(process)
        deadline = time.monotonic() + 60
        while not ready.exists():
            assert process.poll() is None, f"the worker ended; its logs are in {home}"
            assert time.monotonic() < deadline, f"the worker is not ready; its logs are in {home}"
            time.sleep(0.1)
        self.clients.append(yr.datasystem.KVClient("127.0.0.1", port))
        self.clients[-1].init()

    def put(self, worker, keys, size=1024):
        assert not self.clients[worker].mset(keys, [bytes(size)] * len(keys), WriteMode.NONE_L2_CACHE_EVICT)

    def delete(self, worker, keys):
        assert not self.clients[worker].delete(keys)

    def readable(self, worker, key):
        try:
            return self.clients[worker].get([key])[0] is not None
        except RuntimeError:
            return False

    def close(self):
        self.clients.clear()
        for process in self.processes:
            process.kill()
            process.wait()


if __name__ == "__main__":
    cluster = Cluster()
    try:
        answer_calls(cluster)
    finally:
        cluster.close()
