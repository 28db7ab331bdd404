"""A coding agent's chats, made of the source and the manual in Python's own library."""

import json
import random
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

type Json = dict[str, Any]

_BYTES_PER_TOKEN = 4.3
_FOLLOW_UP_BYTES = 2000
_TOOLS = {
    "read_file": ("Returns some lines of a file", {"path": "string", "first": "integer", "count": "integer"}),
    "write_file": ("Replaces a file with the given text", {"path": "string", "text": "string"}),
    "search": ("Finds a pattern in the files below a folder", {"pattern": "string", "folder": "string"}),
    "run": ("Runs a shell command and returns its output", {"command": "string", "timeout": "number"}),
    "list_files": ("Lists a folder", {"folder": "string", "hidden": "boolean"}),
    "ask": ("Asks the user a question and waits for the answer", {"question": "string"}),
}


def _tool(name: str, description: str, types: dict[str, str]) -> Json:
    properties = {key: {"type": kind, "description": f"The {key}"} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": [*types][:1]}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


def _passages(texts: list[str], size: int, rng: random.Random) -> Iterator[str]:
    """Each once. After that they come again under another number, and so are still new to a cache."""
    cut = [text[start : start + size] for text in texts for start in range(0, len(text) - size, size)]
    rng.shuffle(cut)
    for number in range(1 << 62):
        yield f"{number} {cut[number % len(cut)]}"


class Chats:
    def __init__(self, seed: int) -> None:
        library = Path(sysconfig.get_path("stdlib"))
        paths = sorted([*library.glob("*.py"), *library.glob("*/*.py")])
        skipped = ("test", "encodings", "pydoc_data", "site-packages")
        sources = [path.read_text(errors="replace") for path in paths if path.parent.name not in skipped]
        self._rng = random.Random(seed)
        self._code = _passages(sources, 5000, self._rng)
        self._prose = _passages(list(topics.values()), 500, self._rng)
        self._calls = 0

    def pair(self, tokens: int) -> tuple[bytes, bytes]:
        """A new chat of about so many tokens, and the same with about 500 more."""
        tools = [_tool(name, *details) for name, details in _TOOLS.items()][: 6 if tokens > 2000 else 2]
        messages = [self._say("system", 400), self._say("user", 300)]
        body = {"model": "m", "messages": messages, "tools": tools, "stream": True}
        size = len(json.dumps(body))
        while (left := int(tokens * _BYTES_PER_TOKEN) - size) > 600:
            if len(messages) % 10 == 0:
                step = [self._say("assistant", 400), self._say("user", 200)]
            else:
                step = self._tool_round(min(self._rng.randrange(500, 5000), left - 500))
            messages += step
            size += sum(len(message["content"]) + 150 for message in step)
        new = json.dumps(body, ensure_ascii=False).encode()
        messages += self._tool_round(_FOLLOW_UP_BYTES)
        return new, json.dumps(body, ensure_ascii=False).encode()

    def _say(self, role: str, size: int) -> Json:
        return {"role": role, "content": next(self._prose)[:size]}

    def _tool_round(self, size: int) -> list[Json]:
        self._calls += 1
        name = f"call_{self._calls}"
        arguments = json.dumps({"path": f"src/module_{self._calls}.py", "first": self._rng.randrange(900)})
        call = {"id": name, "type": "function", "function": {"name": "read_file", "arguments": arguments}}
        return [
            self._say("assistant", self._rng.randrange(40, 250)) | {"tool_calls": [call]},
            {"role": "tool", "tool_call_id": name, "content": next(self._code)[:size]},
        ]
