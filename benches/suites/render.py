"""From the bytes of an agent's chat to its token ids, beside transformers and Dynamo's crates.

All use SmolLM3's tokenizer and Qwen3's template, on one thread. Each chat is sent once, and after all the
others once more with a further tool call. The crate in benches/render times Dynamo.
"""

import json
import os
import subprocess
import time
from collections.abc import Callable, Iterator, Sized
from functools import partial
from importlib.metadata import distribution
from pathlib import Path
from statistics import median
from tempfile import NamedTemporaryFile
from typing import cast

from kvconductor.rendering import Renderer

from ..figures import Figure
from ..render.chats import Chats
from .options import Case, Options

MODEL = "HuggingFaceTB/SmolLM3-3B"
_MANIFEST = Path(__file__).parents[1] / "render" / "Cargo.toml"
_RUN = ["cargo", "run", "--release", "--offline", "--quiet", "--manifest-path", str(_MANIFEST), "--"]
_WARM_UP_CHATS = 20  # of 15,000 tokens, since every tokenizer remembers words
_ROUNDS = 3
_CHECKED_CHATS = 5  # transformers is timed on these, and our ids are compared with its

type Timing = tuple[float, int]  # CPU seconds, and tokens


def _files() -> tuple[Path, Path]:
    """The model's folder and the template. `make bench` has fetched them, since a run has no network."""
    from huggingface_hub import hf_hub_download

    folder = Path(hf_hub_download(MODEL, "tokenizer.json", local_files_only=True)).parent
    return folder, Path(str(distribution("trl").locate_file("trl/chat_templates/qwen3.jinja")))


def _timed(render: Callable[[bytes], Sized], bodies: list[bytes]) -> list[Timing]:
    timings = []
    for body in bodies:
        start = time.process_time()
        length = len(render(body))
        timings.append((time.process_time() - start, length))
    return timings


def _dynamo(bodies: list[bytes]) -> list[Timing]:
    folder, template = _files()
    with NamedTemporaryFile() as file:
        file.write(b"\n".join(bodies))
        file.flush()
        command = [*_RUN, str(folder / "tokenizer.json"), str(template), file.name]
        output = subprocess.check_output(command, env=os.environ | {"FASTOKENS_BPE_THREADS": "1"})
    return [(seconds, length) for seconds, length in json.loads(output)]


def _transformers() -> Callable[[bytes], list[int]]:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    from transformers import AutoTokenizer

    folder, template = _files()
    tokenizer, source = AutoTokenizer.from_pretrained(folder), template.read_text()

    def render(body: bytes) -> list[int]:
        request = json.loads(body)
        ids = tokenizer.apply_chat_template(
            request["messages"],
            request["tools"],
            chat_template=source,
            add_generation_prompt=True,
            return_dict=False,
        )
        return cast(list[int], ids)

    return render


def _ours() -> Callable[[bytes], memoryview]:
    renderer = Renderer(*_files())
    return lambda body: renderer.render(body).token_ids


def _milliseconds(timings: list[Timing]) -> float:
    return 1000 * median(seconds for seconds, _ in timings)


def chats(options: Options, tokens: int, count: int) -> Iterator[Figure]:
    count, source = max(options.scaled(count), _CHECKED_CHATS), Chats(seed=tokens)
    warm_up = [source.pair(15_000)[0] for _ in range(_WARM_UP_CHATS)]
    new, follow_up = map(list, zip(*(source.pair(tokens) for _ in range(count)), strict=True))
    bodies = warm_up + new + follow_up

    ours, dynamo = [], []
    for _ in range(_ROUNDS):
        render = _ours()
        ours.append(_timed(render, bodies))
        dynamo.append(_dynamo(bodies))
        if [length for _, length in ours[-1]] != [length for _, length in dynamo[-1]]:
            raise RuntimeError("Dynamo's prompts have other lengths")
    reference = _transformers()
    if any(render(body).tolist() != reference(body) for body in (new[-1], follow_up[-1], *warm_up[:3])):
        raise RuntimeError("transformers has other ids")

    is_long = tokens > 1000
    for name, kind, start, (over_transformers, over_dynamo, aim) in (
        ("a follow-up turn", follow_up, len(warm_up) + count, (120, 2, 3)),
        ("a new chat", new, len(warm_up), (35, 1, 2)),
    ):
        part = slice(start, start + count)
        figure = partial(
            Figure,
            unit="ms",
            ours=median(_milliseconds(timings[part]) for timings in ours),
            note=f"{median(length for _, length in ours[0][part]):,.0f} tokens",
        )
        yield figure(
            f"CPU for {name}, against transformers",
            peers={"transformers": _milliseconds(_timed(reference, kind[:_CHECKED_CHATS]))},
            at_least=over_transformers if is_long else 1,
        )
        yield figure(
            f"CPU for {name}, against Dynamo",
            peers={"Dynamo": median(_milliseconds(timings[part]) for timings in dynamo)},
            at_least=over_dynamo if is_long else 1,
            aim=aim if is_long else None,
        )


def _resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def memory(options: Options) -> Iterator[Figure]:
    """The cache is full after about half of the chats."""
    count, source = options.scaled(100_000), Chats(seed=0)
    empty = _resident_mib()
    render = _ours()
    yield Figure("memory of a new renderer", "MiB", _resident_mib() - empty)
    for number in range(1, count + 1):
        render(source.pair(1000)[1])
        if number % (count // 4) == 0:
            yield Figure(f"memory after {number:,} different chats", "MiB", _resident_mib() - empty)


CASES: dict[str, Case] = {
    **{
        str(tokens): partial(chats, tokens=tokens, count=count)
        for tokens, count in ((1000, 200), (15_000, 40), (100_000, 10))
    },
    "memory": memory,
}
