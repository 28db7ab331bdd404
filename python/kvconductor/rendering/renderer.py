"""Renders requests here where that is exact, and else asks the engine."""

import asyncio
import json
import logging
import os
import time
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from kvconductor._common.prompt import Prompt
from kvconductor._core import LocalRenderer, Request
from kvconductor.errors import InvalidInputError, NotRenderableError
from kvconductor.rendering import drift, local
from kvconductor.rendering.engine import CHAT, COMPLETIONS, Engine
from kvconductor.rendering.files import template_text

_log = logging.getLogger(__name__)

ROUTES = (CHAT, COMPLETIONS, "/v1/responses", "/v1/messages")

type Body = bytes | bytearray | str | dict[str, Any] | Request


class Renderer:
    """Turns the requests for one model into the token ids that its engine will compute. Thread-safe.

    Making one blocks: it may download the tokenizer, it loads it, and it compares a few prompts with the
    engine's. The options after `served_names` stand for the engine's flags of the same names.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        chat_template: str | os.PathLike[str] | None = None,
        engine: Literal["vllm", "sglang"] = "vllm",
        engine_url: str | None = None,
        *,
        cache_bytes: int = 256 << 20,
        timeout: float = 5.0,
        served_names: str | Iterable[str] = (),
        api_key: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        chat_template_content_format: Literal["auto", "string", "openai"] = "auto",
        exclude_tools_when_tool_choice_none: bool = False,
        max_model_len: int | None = None,
    ) -> None:
        for name, is_valid, expected in (
            ("engine", engine in ("vllm", "sglang"), "vllm or sglang"),
            ("cache_bytes", cache_bytes >= 0, "0 or more"),
            ("api_key", not api_key or (api_key.isascii() and api_key.isprintable()), "printable ASCII"),
            ("timeout", timeout > 0, "more than 0"),
            ("max_model_len", max_model_len is None or max_model_len > 0, "more than 0"),
            (
                "chat_template_content_format",
                chat_template_content_format in ("auto", "string", "openai"),
                "auto, string or openai",
            ),
        ):
            if not is_valid:
                raise InvalidInputError(f"{name}: expected {expected}")
        try:
            default_arguments = json.dumps(dict(chat_template_kwargs or {}))
        except (TypeError, ValueError) as error:
            raise InvalidInputError(f"chat_template_kwargs: {error}") from None
        template = None if chat_template is None else template_text(chat_template)

        self._is_sglang = engine == "sglang"
        self._served_names = (served_names,) if isinstance(served_names, str) else tuple(served_names)
        self._given_max_model_len = self._max_model_len = max_model_len
        self._engine_options = (engine, api_key, timeout, exclude_tools_when_tool_choice_none)
        self._engine = None if engine_url is None else Engine(engine_url, *self._engine_options)
        self._drift = drift.Drift(os.fspath(model))
        self._rendered = self._asked_engine = 0
        self._local: LocalRenderer | None = None
        options = {
            "cache_bytes": cache_bytes,
            "chat_template_kwargs": default_arguments,
            "content_format": chat_template_content_format,
            "exclude_tools_when_tool_choice_none": exclude_tools_when_tool_choice_none,
        }
        try:
            self._local = local.load(model, engine, template, options)
            self._files_problem = self._local.template_problem
        except (InvalidInputError, NotRenderableError) as error:
            if engine_url is None:
                raise
            self._files_problem = str(error)
        if self._files_problem and engine_url:
            _log.warning("%s: %s. The engine is asked instead.", model, self._files_problem)
        self._drift.check(self._probe)

    @property
    def engine_url(self) -> str | None:
        """Can be set, as engines come and go. The new one is probed in the background."""
        return None if (engine := self._engine) is None else engine.url

    @engine_url.setter
    def engine_url(self, url: str | None) -> None:
        if url != self.engine_url:
            self._engine = None if url is None else Engine(url, *self._engine_options)
            if url is not None:
                self._drift.due = time.monotonic()

    @property
    def problem(self) -> str | None:
        """Why chats are not rendered here at present, or None if they are."""
        return self._drift.reason or self._files_problem

    def render(self, body: Body, route: str = CHAT) -> Prompt:
        """Blocks only if the engine has to be asked, for `timeout` seconds at each step."""
        request = _parsed(body)
        try:
            return self.render_here(request, route)
        except NotRenderableError as reason:
            return self._fall_back(request, route, reason)

    async def render_async(self, body: Body, route: str = CHAT) -> Prompt:
        """As `render`, but the engine is asked in a thread."""
        request = _parsed(body)
        try:
            return self.render_here(request, route)
        except NotRenderableError as reason:
            if self._engine is None:
                raise
            return await asyncio.to_thread(self._fall_back, request, route, reason)

    def render_here(self, body: Body, route: str = CHAT) -> Prompt:
        """Never waits for the network. Raises NotRenderableError where `render` would ask the engine."""
        request = _parsed(body)
        if time.monotonic() >= self._drift.due:
            self._drift.check_in_background(self._probe)
        if (reason := self._drift.reason) is not None:
            raise NotRenderableError(reason)
        prompt = self._prompt(request, *self._local_ids(request, route))
        self._rendered += 1
        return prompt

    def ask_engine(self, body: Body, route: str = CHAT) -> Prompt:
        """The engine's own answer, whether or not the request can be rendered here."""
        request, engine = _parsed(body), self._engine
        if route not in ROUTES:
            raise InvalidInputError(f"route: expected one of {', '.join(ROUTES)}")
        if engine is None:
            raise NotRenderableError("there is no engine_url to ask")
        ids, has_more = engine.token_ids(request, route)
        self._asked_engine += 1
        return self._prompt(request, memoryview(ids).toreadonly(), has_more)

    def text(self, body: Body, route: str = CHAT) -> str | None:
        """What is tokenised here, before special tokens and truncation. None if the request gives ids."""
        return self._loaded().text(_parsed(body), route, int(time.time()))

    def spell(self, token_id: int) -> str | None:
        """A token as the vocabulary spells it, or None if it has no such token."""
        return self._loaded().spell(token_id)

    def observe(self, rendered: Prompt | int, prompt_tokens: int) -> None:
        """Compares a prompt, or its length, with the `usage.prompt_tokens` of the engine's response."""
        if isinstance(rendered, int):
            self._drift.compare_counts(rendered, prompt_tokens)
        elif not rendered.partial:
            self._drift.compare_counts(len(rendered.token_ids), prompt_tokens)

    def stats(self) -> dict[str, int]:
        held, hit, missed = self._local.cache_stats() if self._local else (0, 0, 0)
        return {
            "rendered": self._rendered,
            "asked_engine": self._asked_engine,
            "counts_compared": self._drift.counts_compared,
            "counts_differed": self._drift.counts_differed,
            "cache_bytes": held,
            "cache_hit_bytes": hit,
            "cache_missed_bytes": missed,
        }

    def _loaded(self) -> LocalRenderer:
        if self._local is None:
            raise NotRenderableError(self._files_problem)
        return self._local

    def _local_ids(self, request: Request, route: str) -> tuple[memoryview, bool]:
        ids, is_partial = self._loaded().render(request, route, int(time.time()), self._max_model_len)
        return memoryview(ids).cast("I"), is_partial

    def _fall_back(self, request: Request, route: str, reason: NotRenderableError) -> Prompt:
        try:
            return self.ask_engine(request, route)
        except NotRenderableError as error:
            raise NotRenderableError(f"{reason}, and {error}") from None

    def _prompt(self, request: Request, ids: memoryview, is_partial: bool) -> Prompt:
        if self._is_sglang and request.extra_key:
            # Such a request shares blocks only with its like, and no query can name the key.
            ids, is_partial = ids[:0], True
        return Prompt(ids, self._adapter(request), request.cache_salt, is_partial)

    def _adapter(self, request: Request) -> str | None:
        name = request.model
        if not self._is_sglang:
            return name if name and self._served_names and name not in self._served_names else None
        # SGLang takes any name for its model, and `model:adapter` for an adapter.
        if name and name not in self._served_names:
            base = next((served for served in self._served_names if name.startswith(f"{served}:")), "")
            if adapter := name.removeprefix(base).partition(":")[2].strip():
                return adapter
        return request.lora_path

    def _probe(self) -> str | None:
        if (engine := self._engine) is None or self._local is None:
            return None
        difference = drift.probe(
            lambda request, route: self._local_ids(request, route)[0],
            lambda request, route: engine.token_ids(request, route)[0],
            next(iter(self._served_names), None),
        )
        self._max_model_len = self._given_max_model_len or engine.max_model_len()
        return difference


def _parsed(body: Body) -> Request:
    return body if isinstance(body, Request) else Request(body)
