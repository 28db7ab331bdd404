"""A request as the engine will see it."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Prompt:
    """What `Renderer.render` returns, and what `query` and `route` take in place of token ids."""

    token_ids: memoryview = field(repr=False)  # of unsigned 32-bit integers
    lora_name: str | None = None
    cache_salt: str | None = field(default=None, repr=False)
    partial: bool = False  # the request goes on after these tokens: with a picture, or with more prompts
