"""A server that misbehaves on cue."""

import json
import socketserver
import threading
from http.client import parse_headers

import msgpack


def reply(status, body, content_type="application/json"):
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"HTTP/1.1 {status} X\r\nContent-Type: {content_type}\r\nContent-Length: {len(content)}\r\n\r\n"
    return head.encode() + content


NO_MATCH = reply(200, msgpack.packb({"default": {}}), "application/msgpack")
OK = reply(200, {"status": "ok"})
BROKEN = reply(500, {"error": "broken"})
NO_MODEL = reply(404, {"error": "no indexer for model=m tenant=default"})
SILENCE, HANG_UP = b"", None


class ScriptedServer(socketserver.ThreadingTCPServer):
    """Gives each request the next reply of its script, and repeats the last. A tuple is several steps."""

    daemon_threads = True

    def __init__(self, script):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.script = list(script)
        self.requests = []  # (request line, headers, body)
        self.connections = 0
        self.probe_reply = BROKEN  # for an open breaker's probes, which are no part of the script
        threading.Thread(target=self.serve_forever, args=(0.005,)).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(socketserver.StreamRequestHandler):
    def handle(self):
        server = self.server
        server.connections += 1
        while line := self.rfile.readline():
            headers = parse_headers(self.rfile)
            if line.startswith(b"GET /worker_states?model= "):
                self.wfile.write(server.probe_reply)
                continue
            server.requests.append(
                (line.decode().strip(), headers, self.rfile.read(int(headers["content-length"])))
            )
            step = server.script.pop(0) if len(server.script) > 1 else server.script[0]
            for action in step if isinstance(step, tuple) else (step,):
                if action is HANG_UP:
                    return
                self.wfile.write(action)
