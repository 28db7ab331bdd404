"""The gateway before real vLLM servers, given only their URLs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.live.conftest import QUIET
from tests.live.gateway_trial import MODEL

# vLLM's event sockets bind every interface, so the trial gets a network that has only loopback. It gets
# process numbers of its own too, which ends every server with it.
ISOLATED = (
    *("unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"),
    *("sh", "-c", 'ip link set lo up && exec "$@"', "sh"),
)


@pytest.mark.timeout(1800)
def test_predictions_are_exact_prefill_is_near_the_least_and_a_killed_engine_fails_nothing(tmp_path):
    variable = "KVCONDUCTOR_TEST_VLLM_PYTHON"
    python = os.environ.get(variable) or pytest.skip(f"set {variable}; see tests/live/README.md")
    snapshot = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    env = {
        "PATH": os.environ["PATH"],
        "HOME": str(tmp_path),
        "HF_HUB_CACHE": str(snapshot.parents[2]),
        **QUIET,
    }
    trial = [sys.executable, "-m", "tests.live.gateway_trial", Path(python).absolute(), tmp_path]
    subprocess.run([*ISOLATED, *trial], cwd=Path(__file__).parents[2], env=env, check=True)
