"""A reply of made-up words, whole or streamed, in the shape of each of vLLM's four APIs."""

import json
from dataclasses import dataclass
from typing import Any

WORD = " word"


@dataclass(frozen=True)
class Stream:
    before_prefill: bytes
    opening: bytes
    each_token: bytes
    ending: bytes


@dataclass(frozen=True)
class Reply:
    route: str
    id: str
    model: str
    prompt_tokens: int
    new_tokens: int

    def whole(self, cached_tokens: int) -> dict[str, Any]:
        text = WORD * self.new_tokens
        body: dict[str, Any] = {"id": self.id, "model": self.model}
        match self.route:
            case "/v1/responses":
                part = {"type": "output_text", "text": text, "annotations": []}
                output = [{"type": "message", "id": "msg", "role": "assistant", "content": [part]}]
                body |= {"object": "response", "status": "completed", "output": output}
            case "/v1/messages":
                body |= {"type": "message", "role": "assistant", "content": [{"type": "text", "text": text}]}
            case _:
                body = self._choice("message", text, "length")
        return {**body, "usage": self._usage(cached_tokens)}

    def streamed(self, cached_tokens: int, *, include_usage: bool) -> Stream:
        match self.route:
            case "/v1/responses":
                started = {"id": self.id, "object": "response", "status": "in_progress", "usage": None}
                return Stream(
                    _named("response.created", response=started),
                    b"",
                    _named("response.output_text.delta", delta=WORD),
                    _named("response.completed", response=self.whole(cached_tokens)),
                )
            case "/v1/messages":
                usage = self._usage(cached_tokens)
                return Stream(
                    b"",
                    _named("message_start", message=self.whole(cached_tokens) | {"content": []}),
                    _named("content_block_delta", index=0, delta={"type": "text_delta", "text": WORD}),
                    _named("message_delta", usage=usage) + _named("message_stop"),
                )
            case _:
                token = self._choice("delta", WORD, None)
                last = _event(token | {"choices": [], "usage": self._usage(cached_tokens)})
                return Stream(b"", b"", _event(token), (last if include_usage else b"") + b"data: [DONE]\n\n")

    def _choice(self, key: str, text: str, finish_reason: str | None) -> dict[str, Any]:
        if self.route == "/v1/completions":
            kind, content = "text_completion", dict[str, Any](text=text)
        else:
            kind = "chat.completion" if key == "message" else "chat.completion.chunk"
            content = {key: {"role": "assistant", "content": text}}
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}
        return {"id": self.id, "object": kind, "created": 0, "model": self.model, "choices": [choice]}

    def _usage(self, cached: int) -> dict[str, Any]:
        prompt, new, details = self.prompt_tokens, self.new_tokens, {"cached_tokens": cached}
        match self.route:
            case "/v1/responses":
                return {"input_tokens": prompt, "input_tokens_details": details, "output_tokens": new}
            case "/v1/messages":
                return {
                    "input_tokens": prompt - cached,
                    "cache_read_input_tokens": cached,
                    "output_tokens": new,
                }
            case _:
                totals = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
                return {**totals, "prompt_tokens_details": details}


def _event(data: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % json.dumps(data, separators=(",", ":")).encode()


def _named(kind: str, **fields: Any) -> bytes:
    return b"event: %b\n%b" % (kind.encode(), _event({"type": kind, **fields}))
