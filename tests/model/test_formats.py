"""Quantized checkpoints of other programs load with their codes and scales, or are refused."""

import subprocess
from copy import deepcopy
from functools import partial

import pytest
import torch
from e2e.agreement import rms, score, served_logprobs
from e2e.random_models import TINY, damped, make_model
from e2e.rollouts import roll_out
from harness import program
from model.foreign import (
    Checkpoint,
    block_fp8,
    compressed_tensors,
    fastdeploy,
    hadamard,
    modelopt,
    pack_pairs,
    sglang,
)
from transformers import AutoModelForCausalLM

SMALL = TINY | {"num_hidden_layers": 2, "moe_num_experts": 3, "moe_k": 2}
SHAPES = {
    # Every matrix has several groups, and most have several blocks.
    "even": SMALL
    | {"hidden_size": 256, "intermediate_size": 512, "moe_intermediate_size": 512}
    | {"num_attention_heads": 4, "head_dim": 64, "moe_num_shared_experts": 1},
    "odd": SMALL | {"moe_intermediate_size": 140},
}

FD_W4AFP8 = partial(fastdeploy, moe="w4afp8", block=512, group=128, dynamic=True)
CT = compressed_tensors
FORMATS = {
    "block_fp8": ("odd", block_fp8),
    "sglang": ("even", sglang),
    "tensorrt_llm": ("even", partial(sglang, beside=True)),
    "modelopt": ("even", modelopt),
    "fastdeploy_512": ("even", FD_W4AFP8),
    "fastdeploy_256_static": ("even", partial(FD_W4AFP8, block=256, dynamic=False)),
    "fastdeploy_groups_of_256": ("even", partial(FD_W4AFP8, group=256, is_moe_quantized=True)),
    "fastdeploy_w4a8": (
        "even",
        partial(FD_W4AFP8, moe="w4a8", block=128, group=None, dynamic=False),
    ),
    "fastdeploy_fp8": ("even", partial(FD_W4AFP8, moe="block_wise_fp8")),
    "ct_w4a16_experts": ("even", partial(CT, preset="W4A16", only_experts=True, group_size=256)),
    "ct_w4a16_channel": ("odd", partial(CT, preset="W4A16", strategy="channel", group_size=None)),
    "ct_w4a8": ("even", partial(CT, preset="W4A8")),
    "ct_w4afp8": ("even", partial(CT, preset="W4AFP8")),
    "ct_w8a16": ("even", partial(CT, preset="W8A16")),
    "ct_w8a8": ("odd", partial(CT, preset="W8A8")),
    "ct_fp8_tensor": ("odd", partial(CT, preset="FP8")),
    "ct_fp8_channel": ("odd", partial(CT, preset="FP8_DYNAMIC")),
    "ct_fp8_block": ("even", partial(CT, preset="FP8_BLOCK")),
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    checkpoints = {}
    for name, settings in SHAPES.items():
        folder = tmp_path_factory.mktemp(name)
        model = make_model("ernie4_5_moe", settings)
        with damped(model, routed=1, others=1 / 4):
            model.save_pretrained(folder)
        checkpoints[name] = Checkpoint.read(folder)
    return checkpoints


def convert(originals, name):
    shape, write = FORMATS[name]
    checkpoint = deepcopy(originals[shape])
    return checkpoint, write(checkpoint)


def load(checkpoint, folder, device="cpu"):
    command = [program("weights_driver"), checkpoint.write(folder / "model"), device, folder]
    return subprocess.run(command, capture_output=True, text=True)


def test_nibbles_are_packed_as_each_format_packs_them():
    codes = (torch.arange(128) + 3 * torch.arange(2)[:, None]) % 15 - 7
    packed = [pack_pairs(codes.T.contiguous(), 0), pack_pairs(codes, 1), pack_pairs(codes, 0)]
    fastdeploys, sglangs, modelopts = (bytes(p.flatten()[:4].tolist()).hex() for p in packed)
    assert (fastdeploys, sglangs, modelopts) == ("a9dccbfe", "a9cbed0f", "c9daebfc")


@pytest.mark.parametrize("name", FORMATS)
def test_the_back_end_holds_exactly_the_stored_weights(name, originals, device, tmp_path):
    checkpoint, expected = convert(originals, name)
    result = load(checkpoint, tmp_path, device)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")  # Nor is any unused.
    (tmp_path / "config.json").write_text("{}")
    held = Checkpoint.read(tmp_path).tensors
    assert {name.rpartition(".")[0] for name in held} == set(expected)
    for module, weights in expected.items():
        values = (held[f"{module}.codes"] * held[f"{module}.scales"]).flatten(1)
        assert torch.equal(values[:, : weights.shape[1]], weights), module
        assert not values[:, weights.shape[1] :].any(), module


@pytest.mark.parametrize(
    "name",
    ["modelopt", "fastdeploy_512", "fastdeploy_256_static", "fastdeploy_w4a8", "ct_w4a16_experts"],
)
def test_rollouts_follow_the_stored_weights(name, originals, device, tmp_path):
    """Only the activations' rounding is left, which is far finer than that of 4-bit weights."""
    checkpoint, values = convert(originals, name)
    original = deepcopy(originals["even"])
    stored = deepcopy(original)
    block = checkpoint.config.get("quantization_config", {}).get("hadamard_block_size")
    for module, weights in values.items():
        rotated = block and ".experts." in module and module.endswith("down_proj")
        stored.tensors[f"{module}.weight"] = weights @ hadamard(512, block) if rotated else weights
    models = [
        AutoModelForCausalLM.from_pretrained(each.write(tmp_path / label), dtype=torch.float32)
        for label, each in (("stored", stored), ("original", original))
    ]
    rollouts = roll_out(models[0], checkpoint.write(tmp_path / "m"), tmp_path, "--device", device)
    near, far = (rms(served_logprobs(rollouts) - score(m, rollouts).logprobs) for m in models)
    assert near < far / 2


EXPERT = "model.layers.1.mlp.experts.2.down_proj"
PADDLE_EXPERT = EXPERT.replace("model.", "ernie.")
WEIGHTS = "config_groups.group_0.weights."


def set_key(checkpoint, path, value):
    section = checkpoint.beside or checkpoint.config["quantization_config"]
    *parents, key = path.split(".")
    for parent in parents:
        section = section[parent]
    section[key] = value


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("block_fp8", "quant_method", "awq"),
        ("block_fp8", "weight_block_size", [64, 64]),
        ("sglang", "group_size", 32),
        ("modelopt", "quant_algo", "NVFP4"),
        ("modelopt", "has_zero_point", True),
        ("fastdeploy_512", "is_permuted", None),
        ("fastdeploy_512", "hadamard_block_size", 64),
        ("fastdeploy_512", "moe_quant_type", "wint4"),
        ("fastdeploy_512", "moe_quant_type", "wint2"),
        ("fastdeploy_512", "dense_quant_type", "tensor_wise_fp8"),
        ("ct_w4a8", WEIGHTS + "symmetric", False),
        ("ct_w4a8", WEIGHTS + "group_size", 32),
        ("ct_w4a8", WEIGHTS + "num_bits", 3),
        ("ct_w4a8", "config_groups.group_0.format", "nvfp4-pack-quantized"),
        ("ct_w4a8", "transform_config", {"config_groups": {"R1": {}}}),
        ("ct_w4a8", "ignore", ["re:("]),
        ("ct_fp8_tensor", "config_groups.group_0.input_activations", None),
    ],
)
def test_a_setting_that_cannot_be_followed_is_named(name, key, value, originals, tmp_path):
    checkpoint, _ = convert(originals, name)
    set_key(checkpoint, key, value)
    result = load(checkpoint, tmp_path)
    assert result.returncode == 1
    assert f"{key} is " in result.stderr


@pytest.mark.parametrize("inputs", [None, {"strategy": "group", "group_size": 128}])
def test_only_experts_and_dense_layers_may_differ_in_activations(inputs, originals, tmp_path):
    checkpoint, _ = convert(originals, "ct_w8a8")
    groups = checkpoint.config["quantization_config"]["config_groups"]
    for modules, status in [(r"\.experts\.", 0), (r"0\.self_attn", 1), (r"experts\.2", 1)]:
        changes = {"targets": [f"re:.*{modules}"], "input_activations": inputs}
        groups["group_1"] = groups["group_0"] | changes
        result = load(checkpoint, tmp_path)
        assert (result.returncode, result.stderr.count("input_activations")) == (status, status)


NAN_CODES = torch.full((200, 140), torch.nan).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("name", "tensor", "value", "fault"),
    [
        ("block_fp8", f"{EXPERT}.weight_scale_inv", None, "needs floats"),
        ("block_fp8", f"{EXPERT}.weight_scale_inv", torch.ones(200, 2), "implies [2, 2]"),
        ("block_fp8", f"{EXPERT}.weight", NAN_CODES, "NaN"),
        ("block_fp8", f"{EXPERT}.weight", torch.ones(200, 140), "is not quantized"),
        ("tensorrt_llm", f"{EXPERT}.weight", NAN_CODES, "F8_E4M3"),
        ("modelopt", f"{EXPERT}.pre_quant_scale", torch.full((512,), 0.5), "not all ones"),
        ("fastdeploy_512", f"{PADDLE_EXPERT}.weight_scale", torch.ones(256, 8), "multiple of 128"),
        ("ct_w4afp8", f"{EXPERT}.weight_zero_point", torch.ones(32, 4).int(), "symmetric"),
        ("ct_w4afp8", f"{EXPERT}.weight_g_idx", torch.ones(512).int(), "their own order"),
    ],
)
def test_a_tensor_that_cannot_be_read_is_named(name, tensor, value, fault, originals, tmp_path):
    checkpoint, _ = convert(originals, name)
    checkpoint.tensors[tensor] = value
    if value is None:
        del checkpoint.tensors[tensor]
    result = load(checkpoint, tmp_path)
    assert result.returncode == 1
    assert tensor in result.stderr
    assert fault in result.stderr


def test_codes_need_a_config_and_a_rotation_must_divide_the_width(originals, tmp_path):
    checkpoint, _ = convert(originals, "block_fp8")
    del checkpoint.config["quantization_config"]
    assert "q_proj.weight has the type F8_E4M3" in load(checkpoint, tmp_path).stderr
    checkpoint, _ = convert(originals, "fastdeploy_512")
    checkpoint.config["moe_intermediate_size"] = 768
    assert "hadamard_block_size is 512" in load(checkpoint, tmp_path).stderr
