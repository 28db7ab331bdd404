"""Asks an engine for a request's token ids."""

import json
from array import array
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from kvconductor._core import Request
from kvconductor.errors import InvalidInputError, NotRenderableError, UnavailableError
from kvconductor.rendering.files import Json

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"

# The ids of a request's first prompt, and whether it has more prompts.
type Ids = tuple[array[int], bool]

_MAX_REPLY_BYTES = 256 << 20


class _NoSuchRouteError(Exception):
    pass


class Engine:
    """Uses no proxy and follows no redirect, so that prompts and the key go to the given address alone."""

    def __init__(
        self, url: str, kind: str, api_key: str | None, timeout: float, excludes_tools: bool
    ) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self._host, self._port = parts.hostname or "", parts.port
        except ValueError as error:
            raise InvalidInputError(f"engine_url: {error}") from None
        if parts.scheme not in ("http", "https") or not self._host or parts.username:
            raise InvalidInputError("engine_url: expected http://HOST:PORT or https://HOST:PORT")
        self.url = url
        self._connect = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        self._root = parts.path.rstrip("/").removesuffix("/v1")
        self._kind, self._timeout, self._excludes_tools = kind, timeout, excludes_tools
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._missing_routes: set[str] = set()

    def token_ids(self, request: Request, route: str) -> Ids:
        if request.has_media:
            raise NotRenderableError("the engine is not asked for a request with media, which it would fetch")
        body: Json = dict(request.body) if isinstance(request.body, dict) else json.loads(request.body)
        for holder in (body, body.get("chat_template_kwargs")):
            if route != COMPLETIONS and isinstance(holder, dict) and holder.get("chat_template") is not None:
                raise InvalidInputError("chat_template: a template in a request is never run")
        try:
            if self._kind == "vllm" and route not in self._missing_routes:
                try:
                    return self._render(request, route)
                except _NoSuchRouteError:  # vLLM has these routes only with --enable-scale-out
                    self._missing_routes.add(route)
            return self._tokenize(body, route)
        except _NoSuchRouteError:
            self._missing_routes.clear()  # perhaps this is no engine at all, and the next one will be
            raise NotRenderableError(
                f"the engine has no route that tells the token ids for {route}"
            ) from None
        except LookupError, TypeError, OverflowError:
            raise UnavailableError(f"the engine at {self.url} did not answer with token ids") from None

    def max_model_len(self) -> int | None:
        try:
            lengths = [model.get("max_model_len") for model in self._call("/v1/models")["data"]]
        except _NoSuchRouteError, InvalidInputError, LookupError, TypeError, AttributeError:
            return None
        return next((length for length in lengths if type(length) is int and length > 0), None)

    def _render(self, request: Request, route: str) -> Ids:
        try:
            reply = self._call(f"{route}/render", request.body)
        except InvalidInputError:
            if request.previous_response_id is None:
                raise
            raise NotRenderableError(
                "previous_response_id: the engine does not render stored responses"
            ) from None
        prompts = reply if isinstance(reply, list) else [reply]
        return array("I", prompts[0]["token_ids"]), len(prompts) > 1

    def _tokenize(self, body: Json, route: str) -> Ids:
        """/tokenize is not the path that requests take, so what it leaves out is made up for here."""
        if route == CHAT:
            asked, has_more = self._as_chat(body), False
        elif route == COMPLETIONS and body.get("suffix") is None:
            prompt = body.get("prompt")
            prompts = (
                prompt if isinstance(prompt, list) and prompt and type(prompt[0]) is not int else [prompt]
            )
            add_special_tokens = self._kind == "sglang" or body.get("add_special_tokens", True)
            asked, has_more = (
                {"prompt": prompts[0], "add_special_tokens": add_special_tokens},
                len(prompts) > 1,
            )
        else:
            raise _NoSuchRouteError
        if isinstance(asked.get("prompt"), list):
            reply, asked["add_special_tokens"] = {"tokens": asked["prompt"]}, False
        else:
            reply = self._call("/tokenize", asked)
        ids = array("I", reply["tokens"])

        length = body.get("truncate_prompt_tokens") if self._kind == "vllm" else None
        if length == -1:
            length = (reply.get("max_model_len") or self.max_model_len() or 0) - 1
        if length is not None and len(ids) > length:
            if length < 1 or asked.get("add_special_tokens"):
                raise NotRenderableError("truncate_prompt_tokens: the engine's /tokenize does not truncate")
            ids = ids[:length] if body.get("truncation_side") == "right" else ids[-length:]
        return ids, has_more

    def _as_chat(self, body: Json) -> Json:
        if self._kind == "sglang":  # whose chats ignore these two, while its /tokenize does not
            return {key: body[key] for key in body.keys() - {"add_generation_prompt", "add_special_tokens"}}
        if not isinstance(body.get("messages"), list):
            raise InvalidInputError("messages: expected a list")
        body["messages"] = [
            message | {"reasoning": message["reasoning_content"]}
            if isinstance(message, dict)
            and "reasoning_content" in message
            and message.get("reasoning") is None
            else message
            for message in body["messages"]
        ]
        if self._excludes_tools and body.get("tool_choice") == "none":
            body.pop("tools", None)
        body.pop("prompt", None)
        return body

    def _call(self, path: str, body: Json | str | bytes | None = None) -> Any:
        """The engine's own words are never passed on, since they quote the request."""
        sent = json.dumps(body) if isinstance(body, dict) else body
        connection = self._connect(self._host, self._port, timeout=self._timeout)
        try:
            encoded = sent.encode() if isinstance(sent, str) else sent
            connection.request("GET" if sent is None else "POST", self._root + path, encoded, self._headers)
            response = connection.getresponse()
            reply = response.read(_MAX_REPLY_BYTES)
            if response.status == 200:
                return json.loads(reply)
        except (OSError, HTTPException, ValueError) as error:
            cause = error if isinstance(error, OSError) else "its reply is not JSON over HTTP"
            raise UnavailableError(f"the engine at {self.url} did not answer: {cause}") from None
        finally:
            connection.close()
        match response.status:
            case 404 if b"does not exist" in reply:
                raise InvalidInputError("model: the engine does not serve it")
            case 404 | 405 | 501:
                raise _NoSuchRouteError
            case 400 | 413 | 422:
                raise InvalidInputError(f"body: the engine refuses it with status {response.status}")
            case status:
                raise UnavailableError(f"the engine at {self.url} answered {path} with status {status}")
