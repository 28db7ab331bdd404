"""What the user tells a gateway. All but the engines' URLs is optional."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

# The key of `tokenizers` and `chat_templates` for the models that have no entry of their own.
EVERY_MODEL = ""


@dataclass(frozen=True, kw_only=True)
class Options:
    """The flags of `kvconductor gateway`, which documents them and holds their defaults."""

    urls: Sequence[str]
    host: str
    port: int
    tokenizers: Mapping[str, str]
    chat_templates: Mapping[str, str]
    rendering: Mapping[str, Any]  # further keywords of `Renderer`
    engine_api_key: str | None = field(repr=False)
    events_port: int | None
    replay_port: int | None
    explain: bool
    max_body_bytes: int
    max_connections: int
    drain_secs: int
    ssl_certfile: Path | None
    ssl_keyfile: Path | None

    def tokenizer_of(self, model: str) -> str | None:
        return self.tokenizers.get(model) or self.tokenizers.get(EVERY_MODEL)

    def chat_template_of(self, model: str) -> str | None:
        return self.chat_templates.get(model) or self.chat_templates.get(EVERY_MODEL)
