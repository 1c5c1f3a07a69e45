"""ERNIE 4.5 VL is served as transformers runs it, with no image, one and several."""

import json
import shutil
import subprocess
from dataclasses import replace

import pytest
import torch
from e2e.agreement import assert_agrees
from e2e.vision_models import TINY_VL, make_vision_model, roll_out_with_images
from harness import program
from safetensors.torch import load_file, save_file
from waybill import TraceError, replay

# ERNIE-4.5-VL-28B-A3B has the defaults' widths. The CPU keeps only the tower's heads of 80.
PUBLISHED = {"text_config": {"num_hidden_layers": 3}, "vision_config": {"depth": 3}}
NARROW = {"vision_config": {"depth": 1, "hidden_size": 160, "num_heads": 2, "intermediate_size": 8}}

# The other way round from TINY_VL: the image experts are the wider, and a head needs no padding.
OTHER = {
    "text_config": TINY_VL["text_config"]
    | {
        "moe_intermediate_size": [24, 264],
        "mlp_layer_types": ["sparse", "dense", "sparse"],
        "tie_word_embeddings": False,
    },
    "vision_config": {"depth": 1, "hidden_size": 128, "num_heads": 1, "intermediate_size": 40},
    "tie_word_embeddings": False,
}

# TINY_VL as Baidu's own config.json spells it.
BAIDU = {key: value for key, value in TINY_VL["text_config"].items() if key != "rope_parameters"}
BAIDU |= {
    key: value for key, value in TINY_VL.items() if key.endswith(("start_token_id", "end_token_id"))
}
BAIDU |= {
    "model_type": "ernie4_5_moe_vl",
    "moe_num_experts": [6, 6],
    "moe_layer_start_index": [1, 1],
    "moe_layer_end_index": [4, 3],
    "rope_theta": 1000,
    "rope_scaling": {"type": "default", "mrope_section": [9, 9, 6]},
    "im_patch_id": TINY_VL["image_token_id"],
    "spatial_conv_size": 2,
    "vision_config": {"depth": 2, "embed_dim": 72, "num_heads": 3, "mlp_ratio": 2.12},
}


@pytest.fixture(scope="module")
def tiny(device, tmp_path_factory):
    """The model, its folder as save_pretrained writes it, and its rollouts."""
    scratch = tmp_path_factory.mktemp("vision")
    model = make_vision_model(TINY_VL)
    model.save_pretrained(scratch / "model")
    return (
        model,
        scratch / "model",
        roll_out_with_images(scratch / "model", scratch, "--device", device),
    )


def assert_same_bits(rollouts, expected):
    for ours, theirs in zip(rollouts, expected, strict=True):
        assert torch.equal(ours.top_logprobs, theirs.top_logprobs)
        assert torch.equal(ours.routes, theirs.routes)


def test_agrees_with_transformers(tiny):
    model, _, rollouts = tiny
    for rollout in rollouts:
        assert_agrees(model, [rollout])
    assert any((rollout.routes[rollout.prompt_length :] >= 6).any() for rollout in rollouts)


def test_the_comparison_notices_other_pixels_and_other_positions(tiny):
    model, _, (_, rollout, _) = tiny
    pixels, grid = rollout.inputs["pixel_values"], rollout.inputs["image_grid_thw"]
    for change in ({"pixel_values": pixels.roll(1, 0)}, {"image_grid_thw": grid[:, [0, 2, 1]]}):
        with pytest.raises(AssertionError, match="prefill"):
            assert_agrees(model, [replace(rollout, inputs=rollout.inputs | change)])


def test_replay_refuses_a_trace_whose_groups_are_not_the_trainers(tiny):
    model, _, (_, rollout, _) = tiny
    for types in (None, rollout.inputs["mm_token_type_ids"]):
        with (
            pytest.raises(TraceError, match=r"token 5 .*moe_mm_token_type_ids"),
            replay(model, rollout.routes, moe_mm_token_type_ids=types),
        ):
            pass


def test_baidus_config_and_names_give_the_same_bits(tiny, device, tmp_path):
    _, folder, expected = tiny
    tensors = load_file(folder / "model.safetensors")
    renamed = {n.replace("model.vision_model.", "vision_model."): t for n, t in tensors.items()}
    assert "vision_model.ln.bias" in renamed
    save_file(renamed, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(BAIDU))
    assert_same_bits(roll_out_with_images(tmp_path, tmp_path, "--device", device), expected)


def test_routers_have_no_bias_without_moe_use_aux_free(tiny, device, tmp_path):
    tensors = load_file(tiny[1] / "model.safetensors")
    zeros = {name: torch.zeros_like(t) for name, t in tensors.items() if "moe_statics" in name}
    others = {name: t for name, t in tensors.items() if name not in zeros}

    def roll_out(name, tensors, biased):
        folder = tmp_path / name
        folder.mkdir()
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(BAIDU | {"moe_use_aux_free": biased}))
        return roll_out_with_images(folder, folder, "--device", device)

    expected = roll_out("zeroed", others | zeros, biased=True)
    assert_same_bits(roll_out("unused", tensors, biased=False), expected)
    assert_same_bits(roll_out("absent", others, biased=False), expected)


def test_a_quantized_checkpoint_gives_the_bits_of_quantizing_at_load(tiny, device, tmp_path):
    _, folder, _ = tiny
    flags, out = ("--device", device, "--quantization", "w4afp8"), tmp_path / "out"
    subprocess.run([program(), "quantize", folder, out, *flags], check=True)
    expected = roll_out_with_images(folder, tmp_path, *flags)
    assert_same_bits(roll_out_with_images(out, out, "--device", device), expected)


@pytest.mark.parametrize("widths", ["other", "published"])
def test_a_state_dict_agrees_with_transformers(widths, device, tmp_path):
    real = PUBLISHED if device == "cuda" else NARROW
    model = make_vision_model(TINY_VL | (OTHER if widths == "other" else real), device)
    folder = tmp_path / "model"
    model.save_pretrained(folder, save_original_format=False)
    rollouts = roll_out_with_images(folder, tmp_path, "--device", device)
    shutil.rmtree(folder)
    assert_agrees(model, rollouts)
