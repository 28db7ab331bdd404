"""A model's tokenizer and template files, in a folder or on the Hugging Face hub."""

import json
import os
from pathlib import Path
from typing import Any

from kvconductor.errors import InvalidInputError, NotRenderableError

type Json = dict[str, Any]

_WANTED = [
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "params.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
]

# For these an engine builds the prompt in code, or has rules of its own, whatever template the model has.
# Each is the start of a name in the `architectures` of config.json, or of its `model_type`.
_CODED_IN_BOTH = ("DeepseekV4", "Ergo", "Inkling", "KimiK3", "Qwen4", "gpt_oss", "qwen4")
_CODED = {
    "vllm": (*_CODED_IN_BOTH, "DeepseekV32", "HYV4VL", "MoonshotKimia", "shieldgemma2", "siglip"),
    "sglang": (*_CODED_IN_BOTH, "Ernie5_5", "RadioMBart", "gigachat4", "minimax_m3"),
}


class ModelFiles:
    def __init__(self, model: str | os.PathLike[str]) -> None:
        self.name = os.fspath(model)
        folder = Path(model).expanduser()
        self.folder = folder if folder.is_dir() else _download(self.name)
        self.config = self.read("config.json")
        self.tokenizer_config = self.read("tokenizer_config.json")

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def read(self, name: str) -> Json:
        """Empty if there is no such file."""
        try:
            content = json.loads((self.folder / name).read_bytes()) if self.has(name) else {}
        except (OSError, ValueError) as error:
            raise InvalidInputError(f"{self.folder / name}: {error}") from None
        if not isinstance(content, dict):
            raise InvalidInputError(f"{self.folder / name}: expected a JSON object")
        return content

    def context_length(self) -> int | None:
        """What the engine takes as its limit unless a flag says otherwise."""
        config = self.config.get("text_config") or self.config
        lengths = [config.get("max_position_embeddings"), self.tokenizer_config.get("model_max_length")]
        # Where there is no limit, transformers writes 10 ** 30.
        return min((length for length in lengths if type(length) is int and 0 < length < 2**32), default=None)

    def template(self, engine: str, override: str | None, *, with_tools: bool) -> str:
        """The source of the template that the engine uses. Raises NotRenderableError if it uses none."""
        for name in (*(self.config.get("architectures") or ()), self.config.get("model_type") or ""):
            if name.startswith(_CODED[engine]):
                raise NotRenderableError(f"the engine builds the chats of {name} with code of its own")
        if override is not None:
            # SGLang does this to the file of its --chat-template.
            return override.strip("\n").replace("\\n", "\n") if engine == "sglang" else override

        # A model for pictures or sound has a second template, which vLLM uses only without tools.
        processor = self.read("chat_template.json").get("chat_template")
        if isinstance(processor, str) and (engine == "sglang" or not with_tools):
            return processor
        templates = self._named_templates()
        names = list(templates) if engine == "sglang" else ["tool_use"] * with_tools + ["default"]
        for name in names:
            if name in templates:
                if not isinstance(templates[name], str):
                    raise TypeError(f"the chat template {name} is no string")
                return templates[name]
        raise NotRenderableError("the model has no chat template; give one as chat_template")

    def _named_templates(self) -> dict[str, str]:
        paths = {path.stem: path for path in sorted(self.folder.glob("additional_chat_templates/*.jinja"))}
        if self.has("chat_template.jinja"):
            paths = {"default": self.folder / "chat_template.jinja", **paths}
        if paths:
            return {name: _read_template(path) for name, path in paths.items()}
        match self.tokenizer_config.get("chat_template"):
            case str(template):
                return {"default": template}
            case list(templates):
                return {each["name"]: each["template"] for each in templates}
            case templates:
                return dict(templates or {})


def template_text(path_or_text: str | os.PathLike[str]) -> str:
    """As in vLLM, a string is a template unless it names a file or has no brace and no newline."""
    is_text = isinstance(path_or_text, str) and any(sign in path_or_text for sign in "{}\n")
    if is_text and not Path(path_or_text).is_file():
        return os.fspath(path_or_text)
    return _read_template(Path(path_or_text).expanduser())


def _read_template(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise InvalidInputError(f"chat_template: cannot read {path} as UTF-8 text: {error}") from None
    if not text.strip():
        raise InvalidInputError(f"chat_template: {path} is empty")
    return text


def _download(name: str) -> Path:
    if name.startswith(("/", ".", "~")) or Path(name).exists():
        raise InvalidInputError(f"model: {name} is not a folder")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with disable_progress_bars():
            return Path(snapshot_download(name, allow_patterns=_WANTED))
    except Exception as error:  # those of the hub's HTTP library have no base in common with its own
        cause = str(error).strip().partition("\n")[0]
        raise InvalidInputError(f"model: {name} is not a folder, and the hub says: {cause}") from None
