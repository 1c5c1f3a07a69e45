"""Trainers open stored traces with `paddle.load`, so Paddle itself must find the routes in them."""

import json
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
from e2e.agreement import assert_agrees
from e2e.rollouts import complete
from harness import EMBEDDED_MODEL, replay_flags, serve
from transformers import AutoModelForCausalLM, AutoTokenizer

MAX_MODEL_LEN = 64
MOE_LAYERS = 3

# Each store's options, then the type of its tensors and the value of their padding.
STORES = {
    "unpadded": ({"pad_to_max_len": False}, "paddle.int32", None),
    "padded": ({"pad_to_max_len": True}, "paddle.int32", -1),
    "fused": ({"pad_to_max_len": True, "use_fused_put": True}, "paddle.int32", -1),
    "fused_unpadded": ({"pad_to_max_len": False, "use_fused_put": True}, "paddle.int32", None),
    "bytes": ({"pad_to_max_len": True, "routing_dtype": "auto"}, "paddle.uint8", 255),
}

# Paddle and PyTorch do not share a process well.
LOAD_WITH_PADDLE = """
import json, sys
import paddle
tensors = {path: paddle.load(path) for path in sys.argv[1:]}
print(json.dumps({path: [str(tensor.dtype), tensor.tolist()] for path, tensor in tensors.items()}))
"""


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """The same rollout in each store: its record, and each of its files as Paddle reads it."""
    if find_spec("paddle") is None:
        pytest.skip("paddlepaddle is not installed")
    root = tmp_path_factory.mktemp("stores")
    prompt = AutoTokenizer.from_pretrained(EMBEDDED_MODEL).encode(
        "<s>User: What is 27 + 45?\nAssistant: "
    )
    rollouts = {}
    for name, (options, _, _) in STORES.items():
        flags = replay_flags(root / name, **options)
        with serve(EMBEDDED_MODEL, "--max-model-len", MAX_MODEL_LEN, *flags) as server:
            body = {"temperature": 0, "max_tokens": 24, "logprobs": 20}
            rollouts[name] = complete(server, root / name, "sum", prompt, **body)
    paths = [str(path.relative_to(root)) for path in root.glob("*/sum/*")]
    command = [sys.executable, "-c", LOAD_WITH_PADDLE, *paths]
    output = subprocess.run(command, cwd=root, stdout=subprocess.PIPE, check=True).stdout
    return rollouts, json.loads(output.splitlines()[-1])


@pytest.mark.parametrize("name", STORES)
def test_paddle_reads_the_routes_that_transformers_takes(name, stored):
    options, dtype, fill = STORES[name]
    rollout, files = stored[0][name], stored[1]
    fused = options.get("use_fused_put")
    stems = ["sum"] if fused else [f"layer_{i}" for i in range(MOE_LAYERS)]
    paths = [f"{name}/sum/{stem}.pdtensor" for stem in stems]
    assert sorted(path for path in files if path.startswith(f"{name}/")) == paths
    assert {files[path][0] for path in paths} == {dtype}

    layers = torch.tensor(files[paths[0]][1] if fused else [files[path][1] for path in paths])
    rows = len(rollout.tokens) - 1
    assert layers.shape == (MOE_LAYERS, rows if fill is None else MAX_MODEL_LEN, 3)
    assert all(value == fill for value in layers[:, rows:].flatten().tolist())
    routes = layers[:, :rows].transpose(0, 1)
    assert torch.equal(routes, stored[0]["unpadded"].routes)
    model = AutoModelForCausalLM.from_pretrained(EMBEDDED_MODEL, dtype=torch.bfloat16)
    assert_agrees(model, [replace(rollout, routes=routes)])
