import shutil
import subprocess
from functools import cache

import pytest

pytest.register_assert_rewrite("harness")


@cache
def has_gpu() -> bool:
    if shutil.which("nvidia-smi") is None:
        return False
    listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, check=False)
    return listing.stdout.startswith(b"GPU")


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def device(request: pytest.FixtureRequest) -> str:
    """Each value of --device. `pytest -k cuda` runs the GPU's cases alone."""
    if request.param == "cuda" and not has_gpu():
        pytest.skip("cuda: this machine has no NVIDIA GPU")
    return request.param
