import contextlib
import json
import os
import subprocess
from pathlib import Path

import pytest

# Nothing is downloaded or reported, and whatever is opened stays on loopback.
QUIET = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_TARGET_DEVICE": "cpu",
    "OMP_NUM_THREADS": "1",
}


@pytest.fixture
def start(tmp_path):
    """Runs a script of this folder in the Python that a variable names, and returns a function that calls it.

    The script reads one JSON line a call, and answers with one on the descriptor that is its first argument.
    """
    with contextlib.ExitStack() as stack:

        def start(variable, script):
            python = os.environ.get(variable) or pytest.skip(f"set {variable}; see tests/live/README.md")
            reading, writing = os.pipe()
            process = subprocess.Popen(
                [Path(python).absolute(), Path(__file__).with_name(script), str(writing)],
                stdin=subprocess.PIPE,
                pass_fds=[writing],
                cwd=tmp_path,
                env={"PATH": os.environ["PATH"], "HOME": str(tmp_path), **QUIET},
                text=True,
            )
            os.close(writing)
            stack.enter_context(process)
            answers = stack.enter_context(os.fdopen(reading))

            def call(method, **arguments):
                print(json.dumps([method, arguments]), file=process.stdin, flush=True)
                answer = answers.readline()
                assert answer, f"{script} ended during {method}"
                return json.loads(answer)

            return call

        yield start
