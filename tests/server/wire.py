"""Request bodies, and HTTP written by hand for what a library will not send."""

import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from http.client import parse_headers

from prometheus_client.parser import text_string_to_metric_families

MAX_BODY_BYTES = 16 << 20
JSON = "Content-Type: application/json"


def registration(instance_id="w1", **fields):
    return {
        "instance_id": instance_id,
        "dp_rank": 0,
        "type": "vLLM",
        "modelname": "m",
        "block_size": 4,
    } | fields


def store(instance_id, tokens, **fields):
    """A body of /events, with the engine hashes 1, 2, 3..."""
    hashes = list(range(1, len(tokens) // 4 + 1))
    event = {"event_type": "stored", "token_ids": tokens, "block_size": 4, "block_hashes": hashes} | fields
    return {"instance_id": instance_id, "events": [event]}


def query(tokens, **fields):
    return {"model": "m", "block_size": 4, "token_ids": tokens} | fields


def longest(reply, instance_id="w1"):
    return reply["default"].get(instance_id, {"longest_matched": 0})["longest_matched"]


def ask(http, tokens, instance_id="w1", **fields):
    return longest(http.post("/query", json=query(tokens, **fields)).raise_for_status().json(), instance_id)


def scrape(http):
    """Each sample under its name and its label values, in the order of the labels' names."""
    families = text_string_to_metric_families(http.get("/metrics").raise_for_status().text)
    return {
        (
            sample.name.removeprefix("kv_conductor_"),
            *dict(sorted(sample.labels.items())).values(),
        ): sample.value
        for family in families
        for sample in family.samples
    }


def head(*headers, line="POST /query HTTP/1.1"):
    return "\r\n".join([line, "Host: 127.0.0.1", *headers, "", ""]).encode()


def request(body, *headers, line="POST /query HTTP/1.1"):
    content = json.dumps(body).encode()
    return head(JSON, f"Content-Length: {len(content)}", *headers, line=line) + content


def chunked(body, *headers, line="POST /query HTTP/1.1"):
    """`request`, in chunks that hold what looks like the end of a request."""
    content = json.dumps(body).encode()
    parts = (content[:1], b"\r\n\r\n", content[1:], b"")
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in parts)
    return head(JSON, "Transfer-Encoding: chunked", *headers, line=line) + chunks


@contextlib.contextmanager
def in_thread(server, listener):
    """Runs a uvicorn server in this process, and gives its port."""
    with listener, ThreadPoolExecutor(1) as thread:
        port, running = listener.getsockname()[1], thread.submit(server.run, [listener])
        try:
            yield port
        finally:
            server.should_exit = True
        running.result()


class RawConnection:
    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=20)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._file = self.socket.makefile("rb")
        self.send = self.socket.sendall

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._file.close()
        self.socket.close()

    def reply(self):
        """The status and the JSON body."""
        status = int(self._file.readline().split()[1])
        self.headers = parse_headers(self._file)
        body = self._file.read(int(self.headers.get("content-length", 0)))
        return status, json.loads(body) if body.startswith(b"{") and self.headers[
            "content-type"
        ] == "application/json" else body

    def is_closed_by_server(self):
        return self._file.read(1) == b""
