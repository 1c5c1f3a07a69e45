import pytest
from harness.locations import EMBEDDED_MODEL
from harness.server import serve
from server.calls import complete, metrics, open_choices, wait_until


@pytest.fixture(scope="session")
def shared_server():
    with serve("--served-model-name", "sums", "--threads", 1) as running:
        yield running, complete(running, seed=1, logprobs=2)
    assert running.process.returncode == 0, running.log


@pytest.fixture
def server(shared_server):
    """The embedded model's server. Whatever a test does to it, it must be left as good as new."""
    running, reference = shared_server
    yield running
    assert complete(running, seed=1, logprobs=2) == reference
    wait_until(lambda: open_choices(running) == 0)
    assert metrics(running)["fastdeploy:gpu_cache_usage_perc"] == 0


@pytest.fixture(scope="session")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(EMBEDDED_MODEL)
