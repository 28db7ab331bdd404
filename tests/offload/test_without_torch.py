import subprocess
import sys
from importlib.util import find_spec

import pytest


def run(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_torch_is_not_imported_until_it_is_asked_for():
    done = run(
        "import sys; from kvconductor import Conductor, Router, offload\n"
        "print(offload.is_tensor([1]), {'torch', 'torch_npu'} & sys.modules.keys())"
    )
    assert done.stdout == "False set()\n", done.stderr


@pytest.mark.skipif(find_spec("torch_npu") is not None, reason="torch-npu is installed")
def test_asking_for_an_npu_without_its_extra_says_what_is_missing():
    done = run("from kvconductor import offload; offload.npu_device()")
    assert "DeviceError: torch-npu (the `npu` extra" in done.stderr
