"""The indexes alone, without sockets, decoding or hashing. The crate in benches/core does the timing."""

import json
import subprocess
from array import array
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from tempfile import NamedTemporaryFile

from ..figures import Figure
from ..sides.side import OURS
from ..workload.fleet import Fleet
from .options import Case, Options

_RUN = ["cargo", "run", "--release", "--offline", "--quiet", "--manifest-path"]
_MANIFEST = Path(__file__).parents[1] / "core" / "Cargo.toml"
_ROUND_REQUESTS = 128
_CHECKED = 8  # one lookup in so many; the truth costs far more than the lookup
_UNCHECKED = (1 << 64) - 1
_REPEATS = 3


def _workload(options: Options, fleet: Fleet) -> array[int]:
    """Fills the caches and turns them over three times. `core/src/workload.rs` has the layout."""
    words = array("Q", [fleet.workers, fleet.block_size])
    prompts = options.prompts()
    blocks = 4 * fleet.workers * fleet.capacity
    while blocks > 0:
        requests = list(islice(prompts, _ROUND_REQUESTS))
        words.append(len(requests))
        for number, prompt in enumerate(requests):
            hashes = prompt.engine_hashes(fleet.block_size, prompt.length)
            if number % _CHECKED:
                digest = _UNCHECKED
            else:
                digest = sum((w + 1) * (n // fleet.block_size) ** 2 for w, n in fleet.truth(prompt).items())
            words.extend([digest, len(hashes), *hashes])
        steps = [step for prompt in requests for step in fleet.serve(prompt)]
        words.append(len(steps))
        for step in steps:
            stored = step.hashes[step.first : step.last]
            parent = step.hashes[step.first - 1] if step.first else 0
            words.extend([step.worker, parent, len(step.evicted), *step.evicted, len(stored), *stored])
            blocks -= len(stored)
    return words


def operations(options: Options, pattern: Fleet) -> Iterator[Figure]:
    with NamedTemporaryFile() as file:
        file.write(_workload(options, replace(pattern, capacity=options.scaled(pattern.capacity))))
        file.flush()
        for threads in (1, 2):
            runs: dict[str, list[dict[str, float]]] = {OURS: [], "dynamo": [], "smg": []}
            for _ in range(_REPEATS):
                for index, results in runs.items():
                    command = [*_RUN, str(_MANIFEST), "--", index, str(threads), file.name]
                    results.append(json.loads(subprocess.check_output(command)))
            for part, name in (
                ("all", "block operation"),
                ("lookups", "block looked up"),
                ("events", "event block"),
            ):
                cpu = {index: median(result[part] for result in results) for index, results in runs.items()}
                figure = partial(Figure, unit="ns", ours=cpu[OURS])
                target = 2 if part == "all" else None
                title = f"CPU per {name}, threads={threads}, against"
                yield figure(f"{title} Dynamo", peers={"Dynamo": cpu["dynamo"]}, at_least=target)
                yield figure(f"{title} SMG", peers={"SMG": cpu["smg"]}, aim=target)


CASES: dict[str, Case] = {
    f"{shape}.{block_size}": partial(operations, pattern=Fleet(128, block_size, 16_384, chunk))
    for shape, chunk in (("requests", None), ("steps", 8192))
    for block_size in (16, 128)
}
