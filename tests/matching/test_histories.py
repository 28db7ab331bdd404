"""Holds the core to the naive model.

KVCONDUCTOR_TEST_HISTORIES sets how many histories each case plays, and KVCONDUCTOR_TEST_SEED the first seed.
"""

import os
from collections import Counter

import pytest

from tests.matching.histories import History
from tests.matching.trial import Trial
from tests.support import wait_until

COUNT = int(os.environ.get("KVCONDUCTOR_TEST_HISTORIES", 8))
FIRST_SEED = int(os.environ.get("KVCONDUCTOR_TEST_SEED", 0))
STEPS = 80
CASES = [
    "colliding",
    "colliding tiers",
    "tiers relabelling",
    "tiers faults",
    "pools",
    "pools tiers faults",
    "groups colliding",
    "groups tiers",
    "groups pools tiers faults",
]

pytestmark = [pytest.mark.parametrize("features", CASES), pytest.mark.timeout(60 + 3 * COUNT)]


def play(features, count, lifetime=None):
    for seed in range(FIRST_SEED, FIRST_SEED + count):
        trial = Trial(segments=seed % 4 == 3, lifetime=lifetime)
        history = History(seed, features.split(), trial)
        try:
            history.play(STEPS)
            history.remove_everything()
        except AssertionError as error:
            error.add_note(f"seed {seed}, step {len(history.steps)}")
            raise
        yield seed, trial


def test_answers_agree_with_the_naive_model(features):
    seen = sum((trial.seen for _, trial in play(features, COUNT)), Counter())
    if COUNT >= 8:  # a single history, replayed by its seed, need not reach everything
        assert seen["npu_blocks"]
        assert bool(seen["cpu_blocks"] and seen["disk_blocks"]) == (
            "tiers" in features or "pools" in features
        )
        assert bool(seen["shared_end"]) == ("pools" in features)


def test_expiry_never_raises_an_answer_and_leaves_every_table_empty(features):
    for seed, trial in list(play(features, COUNT // 8 + 1, lifetime=0.02)):
        try:
            wait_until(lambda trial=trial: not trial.leftovers())
        finally:
            assert trial.leftovers() == {}, f"seed {seed}"
