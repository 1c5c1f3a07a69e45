from pathlib import Path
from typing import NamedTuple

import pytest
from control.steering import fingerprint, from_disk, start, weights_b, write_checkpoint
from harness import EMBEDDED_MODEL, Server


class Fresh(NamedTuple):
    """A server that was started on some weights, and is never updated."""

    folder: Path
    server: Server
    fingerprint: list


@pytest.fixture(scope="package")
def a(device):
    with start(EMBEDDED_MODEL, device) as server:
        yield Fresh(EMBEDDED_MODEL, server, fingerprint(server))


@pytest.fixture(scope="package")
def b(device, tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("weights") / "b", weights_b())
    with start(folder, device) as server:
        yield Fresh(folder, server, fingerprint(server))


LAYOUTS = {"one rank": [], "two ranks": ["--dp-size", 2, "--enable-expert-parallel"]}


@pytest.fixture(scope="package", params=LAYOUTS)
def layout(request, device):
    if device == "cuda" and LAYOUTS[request.param]:
        pytest.skip("cuda: several ranks need several GPUs")
    return LAYOUTS[request.param]


@pytest.fixture(scope="package")
def running(device, layout):
    with start(EMBEDDED_MODEL, device, *layout) as server:
        yield server
    assert server.process.returncode == 0, server.log


@pytest.fixture
def server(running):
    """It has the weights A, under the version "A", and an empty cache."""
    running.post("/resume_memory_occupation")
    from_disk(running, EMBEDDED_MODEL, weight_version="A")
    running.post("/continue_generation")
    return running
