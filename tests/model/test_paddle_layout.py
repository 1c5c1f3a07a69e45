"""ERNIE's -Paddle checkpoints give the very bits that their -PT twins give."""

import subprocess
import sys
from importlib.util import find_spec

import pytest
from harness import EMBEDDED_MODEL
from model.fingerprint import fingerprint
from model.foreign import Checkpoint, fuse_as_paddle, is_linear

DRAFTING = ("--speculative-config", '{"method": "mtp", "adaptive": false}')

# Paddle's own layers give each matrix its orientation, and Paddle writes the file.
SAVE_WITH_PADDLE = """
import sys
import paddle
from safetensors.numpy import load_file
for path in sys.argv[1:]:
    state = {}
    for name, values in load_file(path).items():
        tensor = paddle.to_tensor(values)
        if name.endswith(".weight") and values.ndim == 2 and "embed_tokens" not in name:
            layer = paddle.nn.Linear(in_features=values.shape[1], out_features=values.shape[0])
            layer.weight.set_value(tensor.T.contiguous())
            tensor = layer.weight
        routes = ".gate." in name or "moe_statics" in name
        state[name] = tensor if routes else tensor.astype("bfloat16")
    paddle.save(state, path, safetensors=True)
"""


def write_with_paddle(parts):
    if find_spec("paddle") is None:
        pytest.skip("paddlepaddle is not installed")
    for folder, part in parts.items():
        Checkpoint(part.config, {n: t.float() for n, t in part.tensors.items()}).write(folder)
    files = [folder / "model.safetensors" for folder in parts]
    subprocess.run([sys.executable, "-c", SAVE_WITH_PADDLE, *files], check=True)


def write_with_torch(parts):
    for folder, part in parts.items():
        tensors = {n: t.T if is_linear(n, t) else t for n, t in part.tensors.items()}
        Checkpoint(part.config, tensors).write(folder)


@pytest.mark.parametrize(
    ("write", "fused"),
    [(write_with_paddle, True), (write_with_torch, False)],
    ids=["paddle", "torch"],
)
def test_same_bits_with_the_draft_layer_in_its_folder(write, fused, device, tmp_path):
    original = Checkpoint.read(EMBEDDED_MODEL)
    original.tensors["lm_head.weight"] = original.tensors["model.embed_tokens.weight"]
    tensors = fuse_as_paddle(original.tensors) if fused else original.tensors
    config = original.config | {"num_hidden_layers": 5, "remove_tail_layer": True}
    config["n_routed_experts"] = config.pop("moe_num_experts")
    config["n_shared_experts"] = config.pop("moe_num_shared_experts")
    target, draft = ({n: t for n, t in tensors.items() if (".mtp_" in n) == d} for d in (0, 1))
    write({tmp_path: Checkpoint(config, target), tmp_path / "mtp": Checkpoint(config, draft)})
    flags = (*DRAFTING, "--device", device, "--quantization", "w4afp8")
    assert fingerprint(tmp_path, *flags) == fingerprint(EMBEDDED_MODEL, *flags)


def test_a_router_has_no_bias_without_moe_use_aux_free(tmp_path):
    checkpoint = Checkpoint.read(EMBEDDED_MODEL)
    biases = [name for name in checkpoint.tensors if "moe_statics" in name]
    for name in biases:
        checkpoint.tensors[name].zero_()
    zeroed = fingerprint(checkpoint.write(tmp_path / "zeroed"))
    checkpoint.config["moe_use_aux_free"] = False
    for name in biases:
        del checkpoint.tensors[name]
    assert fingerprint(checkpoint.write(tmp_path / "without")).rollout == zeroed.rollout
