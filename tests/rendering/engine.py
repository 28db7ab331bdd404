"""An engine's HTTP routes for token ids, on loopback. transformers renders for it."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from transformers import AutoTokenizer


class FakeEngine:
    """`routes` is "render" (vLLM with --enable-scale-out), "tokenize" (vLLM without, and SGLang) or None."""

    def __init__(self, model, *, chat_template=None, routes="render", api_key=None):
        self.chat_template, self.routes, self.api_key = chat_template, routes, api_key
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.requests = []  # path and body
        self.forced = None  # status, headers and body of every reply
        engine = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
                engine.requests.append((self.path, body))
                status, headers, reply = engine.forced or engine._reply(self.path, self.headers, body)
                encoded = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
                self.send_response(status)
                for name, value in {"Content-Length": str(len(encoded)), **headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(encoded)

            do_GET = do_POST

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def ids(self, body):
        if "messages" not in body:
            return self.tokenizer.encode(body.get("prompt") or body["input"])
        messages = [message | {"content": _flat(message["content"])} for message in body["messages"]]
        options = {"chat_template": self.chat_template, "add_generation_prompt": True, "return_dict": False}
        return self.tokenizer.apply_chat_template(messages, body.get("tools"), **options)

    def _reply(self, path, headers, body):
        if self.api_key and headers["Authorization"] != f"Bearer {self.api_key}":
            return 401, {}, {"error": "Unauthorized"}
        if path == "/v1/models":
            return 200, {}, {"data": [{"id": "m", "max_model_len": 20}]}
        if self.routes == "render" and path.endswith("/render"):
            if "previous_response_id" in body:
                return 400, {}, {"error": {"param": "previous_response_id"}}
            reply = {"token_ids": self.ids(body)}
            return 200, {}, [reply] if "prompt" in body else reply
        if self.routes and path == "/tokenize":
            return 200, {}, {"tokens": self.ids(body), "max_model_len": 20}
        return 404, {}, {"detail": "Not Found"}


def _flat(content):
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)
