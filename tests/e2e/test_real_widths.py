"""Published models' widths, cut to four layers, with random weights.

The GPU's cases need 60 GB of its memory and 25 GB of disk. The CPU runs the same code on narrow
models.
"""

import json
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from e2e.agreement import assert_agrees, closeness_to_emulation
from e2e.random_models import TINY, damped, make_model
from e2e.rollouts import roll_out

PUBLISHED = {
    "ERNIE-4.5-21B-A3B": (
        "ernie4_5_moe",
        {
            "vocab_size": 103424,
            "hidden_size": 2560,
            "num_attention_heads": 20,
            "num_key_value_heads": 4,
            "intermediate_size": 12288,
            "moe_intermediate_size": 1536,
            "moe_num_experts": 64,
            "moe_k": 6,
            "moe_num_shared_experts": 2,
            "rope_theta": 5e5,
            "tie_word_embeddings": True,
        },
    ),
    "GLM-4.5-Air": (
        "glm4_moe",
        {
            "vocab_size": 151552,
            "hidden_size": 4096,
            "num_attention_heads": 96,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "intermediate_size": 10944,
            "moe_intermediate_size": 1408,
            "n_routed_experts": 128,
            "num_experts_per_tok": 8,
            "attention_bias": True,
            "rope_theta": 1e6,
        },
    ),
}
NARROW = TINY | {"moe_intermediate_size": 24}


def write_shard(folder, name, tensor):
    """A safetensors file of one tensor. Unlike the library's writer, many can run at once."""
    dtype = {torch.bfloat16: "BF16", torch.float32: "F32"}[tensor.dtype]
    entry = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [0, tensor.nbytes]}
    header = json.dumps({name: entry}).encode()
    header += b" " * (-len(header) % 8)
    with (folder / f"{name}.safetensors").open("xb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        for piece in tensor.detach().flatten().view(torch.uint8).split(16 << 20):
            file.write(piece.cpu().numpy())


def write_shards(folder, tensors):
    folder.mkdir(exist_ok=True)
    with ThreadPoolExecutor() as pool:
        list(pool.map(partial(write_shard, folder), tensors, tensors.values()))


@pytest.fixture(scope="module", params=PUBLISHED)
def checkpoint(request, device, tmp_path_factory):
    """A model on the device, and the folder that holds it."""
    model_type, settings = PUBLISHED[request.param]
    narrowing = NARROW if device == "cpu" else {}
    model = make_model(model_type, settings | narrowing | {"num_hidden_layers": 4}, device)
    root = tmp_path_factory.mktemp("checkpoint")
    folder = root / "plain"
    tensors = model.state_dict()
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    write_shards(folder, tensors)
    index = {"metadata": {}, "weight_map": {name: f"{name}.safetensors" for name in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    model.config.save_pretrained(folder)
    del tensors
    yield model, folder
    shutil.rmtree(root)
    model.to("meta")
    torch.cuda.empty_cache()


def test_bf16_agrees_with_transformers(checkpoint, device, tmp_path):
    model, folder = checkpoint
    assert_agrees(model, roll_out(model, folder, tmp_path, "--device", device))


def test_w4afp8_is_several_times_closer_to_its_emulation_than_bf16_is(checkpoint, device, tmp_path):
    model, plain = checkpoint
    folder = plain.with_name("damped")
    # The experts are made to dominate. Where FP8 dense layers weigh as much, two correct
    # implementations are not even twice as close to each other as to bf16.
    with damped(model, routed=1 / 2, others=1 / 32) as changed:
        write_shards(folder, changed)
        for file in plain.iterdir():
            if file.stem not in changed:
                (folder / file.name).symlink_to(file)
        rollouts = roll_out(model, folder, tmp_path, "--device", device, "--quantization", "w4afp8")
        assert closeness_to_emulation(model, rollouts, "w4afp8", device) >= 3
