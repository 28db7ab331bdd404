"""Simulated engines on an event loop of their own, and real gateway processes in front of them."""

import asyncio
import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading

import httpx
from aiohttp import web

from kvconductor.demo.engine import EngineSpec, SimulatedEngine
from kvconductor.rendering import Renderer
from tests.support import wait_until

CHAT = "/v1/chat/completions"
WORKER, PREDICTED = "x-kvconductor-worker", "x-kvconductor-predicted-tokens"
COMMAND = (sys.executable, "-m", "kvconductor", "gateway")
_topics = itertools.count()


def topic(length=400):
    """A text that shares no block with any other."""
    return (f"{next(_topics)} is the topic. " * length)[:length]


def chat(*texts, **fields):
    roles = itertools.cycle(("user", "assistant"))
    return {"model": "demo", "messages": [{"role": next(roles), "content": text} for text in texts]} | fields


def cached(reply):
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


class Engine:
    """`routes` replaces the handlers of some paths. Each takes the request and the engine's own handler."""

    def __init__(self, lab, spec, host, port):
        self.routes, self.seen = {}, []
        self.host, self.port = host, port
        self._lab = lab

        @web.middleware
        async def intercept(request, handler):
            self.seen.append((request.method, request.path))
            replacement = self.routes.get(request.path) or self.routes.get("*")
            return await (replacement(request, handler) if replacement else handler(request))

        self.simulated = SimulatedEngine(spec, lab.renderer, [intercept])

    @property
    def name(self):
        return f"{self.host}:{self.port}"

    @property
    def url(self):
        return f"http://{self.name}"

    @property
    def ranks(self):
        return self.simulated.ranks

    @property
    def open_requests(self):
        return sum(rank.open_requests for rank in self.ranks)

    def start(self, tls=None):
        self._lab.call(self.simulated.start(self.host, self.port, tls))
        self.port = int(self.simulated.url.rpartition(":")[2])
        return self

    def kill(self):
        if self.simulated.url:
            self._lab.call(self.simulated.kill())

    def answer(self, path, body, status=200):
        async def fixed(*_):
            return web.json_response(body, status=status)

        self.routes[path] = fixed


class Gateway:
    def __init__(self, arguments, env, command):
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115 (closed by close)
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("KVCONDUCTOR_")}
        self.process = subprocess.Popen(
            [*command, "--port=0", "--conductor-port=0", *map(str, arguments)],
            env=inherited | {"HF_HUB_OFFLINE": "1"} | env,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )
        lines = [self.process.stdout.readline().split() for _ in range(2)]
        assert all(lines), self.log()
        self.url, self.status_url = lines[0][-1].removesuffix("/v1"), lines[1][-1]
        self.address = "127.0.0.1", int(self.url.rpartition(":")[2])
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=60, verify=False)

    def close(self):
        self.http.close()
        with self.process:
            self.process.send_signal(signal.SIGKILL)
        log = self.log()
        self._log.close()
        assert "Traceback" not in log, log

    def log(self):
        self._log.seek(0)
        return self._log.read()

    def wait_until_ready(self):
        wait_until(lambda: self.http.get("/ready").status_code == 200, timeout=60, explain=self.log)
        return self

    def post(self, body, route=CHAT, **options):
        return self.http.post(route, json=body, **options)

    def status(self):
        return self.http.get(f"{self.status_url}/status").json()

    def workers(self):
        return {row["name"]: row for row in self.status()["gateway"]["workers"]}

    def findings(self):
        return {finding["code"]: finding for finding in self.status()["findings"]}

    def wait_for_finding(self, code):
        return wait_until(lambda: self.findings().get(code), timeout=40, explain=self.findings)

    def wait_for_workers(self, names, **fields):
        """Until exactly these workers have these values."""

        def reached():
            return {name for name, row in self.workers().items() if fields.items() <= row.items()} == set(
                names
            )

        wait_until(reached, timeout=40, explain=self.workers)

    def settle(self, *engines):
        """Until the conductor has every batch that the engines have published."""
        sent = {
            (engine.name, number, rank.publisher.batches - 1)
            for engine in engines
            for number, rank in enumerate(engine.ranks)
            if rank.publisher.batches
        }

        def has_all():
            streams = self.http.get(f"{self.status_url}/streams").json()["streams"]
            return sent <= {(each["instance_id"], each["dp_rank"], each["last_seq"]) for each in streams}

        wait_until(has_all)


class Lab(contextlib.ExitStack):
    """Makes engines and gateways, and ends them with its `with` block."""

    def __init__(self, folder):
        super().__init__()
        self.folder = str(folder)
        self.renderer = Renderer(self.folder)
        self._loop = asyncio.new_event_loop()
        thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        thread.start()
        self.callback(self._loop.close)
        self.callback(thread.join)
        self.callback(self._loop.call_soon_threadsafe, self._loop.stop)

    def call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(60)

    def engine(self, host="127.0.0.1", port=0, *, started=True, **spec):
        engine = Engine(self, EngineSpec(**{"folder": self.folder} | spec), host, port)
        self.callback(engine.kill)
        return engine.start() if started else engine

    def gateway(self, *arguments, env=None, ready=True, explain=True, command=COMMAND):
        """An engine among the arguments stands for its URL."""
        words = [each.url if isinstance(each, Engine) else each for each in arguments]
        gateway = Gateway([*words, *["--explain"] * explain], env or {}, command)
        self.callback(gateway.close)
        return gateway.wait_until_ready() if ready else gateway


def request_bytes(body, path=CHAT):
    data = json.dumps(body).encode()
    return b"POST %b HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n%b" % (path.encode(), len(data), data)


def is_openai_error(reply, status):
    return (reply.status_code, set(reply.json()["error"])) == (status, {"message", "type", "param", "code"})
