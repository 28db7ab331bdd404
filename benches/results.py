"""The results of a run, and their file."""

import json
import os
import platform
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Self

import kvconductor

from .figures import Figure
from .sides.baseline import chosen_baseline


@dataclass
class Results:
    run: dict[str, str]
    cases: dict[str, list[Figure]] = field(default_factory=dict)  # a figure stands once for each run

    def rows(self) -> dict[tuple[str, str], list[Figure]]:
        """The runs of each figure, by its case and name."""
        rows = defaultdict(list)
        for case, figures in self.cases.items():
            for figure in figures:
                rows[case, figure.name].append(figure)
        return rows

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1))

    @classmethod
    def read(cls, path: Path) -> Self:
        saved = json.loads(path.read_bytes())
        return cls(saved["run"], {name: [Figure(**f) for f in case] for name, case in saved["cases"].items()})


def describe_run(trace: Path | None, quick: bool) -> dict[str, str]:
    processor = Path("/proc/cpuinfo").read_text().partition("model name\t: ")[2].partition("\n")[0]
    return {
        "machine": f"{len(os.sched_getaffinity(0))} cores, {platform.machine()} {processor}".strip(),
        "versions": f"kvconductor {kvconductor.__version__}, ai-dynamo {version('ai-dynamo')}, "
        f"Python {platform.python_version()}",
        "trace": trace.name if trace else "generated",
        "peer": "another checkout" if chosen_baseline() else "as published",
        "size": "quick" if quick else "full",
    }
