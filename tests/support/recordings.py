"""The recorded streams in tests/captures."""

import base64
import gzip
import json
from pathlib import Path

CAPTURES = Path(__file__).parents[1] / "captures"


def read_recording(name):
    """Its lines, `meta` first."""
    with gzip.open(CAPTURES / f"{name}.jsonl.gz", "rt") as lines:
        return [json.loads(line) for line in lines]


def frames_of(encoded):
    return [base64.b64decode(frame) for frame in encoded]
