"""Another checkout of kvconductor, which takes Dynamo's place when a change is to be measured."""

import os
from pathlib import Path

BASELINE = "baseline"
_VARIABLE = "BENCHES_BASELINE"


def choose_baseline(checkout: Path) -> None:
    os.environ[_VARIABLE] = str(checkout.resolve())


def chosen_baseline() -> Path | None:
    return Path(os.environ[_VARIABLE]) if _VARIABLE in os.environ else None
