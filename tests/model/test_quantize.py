"""`waybill quantize`, and weight updates where a quantized checkpoint is on either side."""

import json
import subprocess

import pytest
import torch
from e2e.emulation import QUANTIZATIONS
from e2e.random_models import TINY, make_model
from harness import EMBEDDED_MODEL, program, serve
from model.fingerprint import SMALL_ENGINE, fingerprint, fingerprint_of
from model.foreign import Checkpoint, block_fp8, fastdeploy

DRAFTING = ("--speculative-config", '{"method": "mtp"}')
MIXED = '{"quantization":"mix_quant","moe_quant_type":"w4afp8"}'


def run(*arguments):
    return subprocess.run([program(), *map(str, arguments)], capture_output=True, text=True)


def quantize(model, out, *flags):
    result = run("quantize", model, out, *flags)
    assert result.returncode == 0, result.stderr
    return out


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    """Its experts are published fused, and its widths are no multiples of a group."""
    folder = tmp_path_factory.mktemp("granite")
    settings = TINY | {"num_hidden_layers": 1, "num_local_experts": 3, "attention_bias": True}
    make_model("granitemoe", settings).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("scheme", [*QUANTIZATIONS, MIXED])
def test_it_loads_to_the_bits_of_quantizing_at_load(scheme, granite, device, tmp_path):
    flags = ("--device", device, "--quantization", *scheme.split())
    out = quantize(granite, tmp_path / "out", *flags, "--max-shard-bytes", 100_000)
    assert fingerprint(out, "--device", device) == fingerprint(granite, *flags)
    assert len(list(out.glob("model-*.safetensors"))) > 3


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("scheme", QUANTIZATIONS)
def test_both_back_ends_write_the_same_bytes(scheme, granite, device, tmp_path):
    def written(model, back_end):
        out = tmp_path / back_end / model.name
        quantize(model, out, "--device", back_end, "--quantization", *scheme.split())
        return {path.name: path.read_bytes() for path in out.iterdir()}

    for model in (granite, EMBEDDED_MODEL):
        assert written(model, device) == written(model, "cpu")


@pytest.fixture(scope="module")
def sums(tmp_path_factory):
    return quantize(EMBEDDED_MODEL, tmp_path_factory.mktemp("sums"), "-q", "w4afp8")


def test_the_draft_layer_and_the_tokenizer_come_along(sums, device):
    flags = (*DRAFTING, "--device", device)
    assert fingerprint(sums, *flags) == fingerprint(EMBEDDED_MODEL, *flags, "-q", "w4afp8")
    result = run("generate", sums, "Add 1 and 2.", "--temperature=0", "-q", "wint8", *flags)
    assert result.stdout.startswith("Adding 1 and 2 gives")
    assert "--quantization is ignored" in result.stderr


def test_safetensors_reads_it_and_it_is_smaller(sums):
    tensors = Checkpoint.read(sums).tensors
    expert = "model.layers.1.mlp.experts.0.up_proj"
    assert tensors[f"{expert}.weight_codes"].shape == (128, 64)
    assert tensors["model.layers.0.self_attn.q_proj.weight_codes"].dtype == torch.float8_e4m3fn
    total = json.loads((sums / "model.safetensors.index.json").read_text())["metadata"][
        "total_size"
    ]
    assert total == sum(tensor.nbytes for tensor in tensors.values())
    assert total < 0.4 * (EMBEDDED_MODEL / "model.safetensors").stat().st_size


def test_refusals_leave_nothing_behind(sums, tmp_path):
    def refusal(*arguments):
        result = run(*arguments)
        assert result.returncode == 1
        assert not (tmp_path / "out").exists()
        return result.stderr

    out = tmp_path / "out"
    assert "--quantization w4afp8" in refusal("quantize", EMBEDDED_MODEL, out)
    assert "quantized already" in refusal("quantize", sums, out, "-q", "wint8")
    before = sorted(sums.iterdir())
    assert "exists" in refusal("quantize", EMBEDDED_MODEL, sums, "-q", "wint8")
    assert sorted(sums.iterdir()) == before
    assert "cannot write" in refusal("quantize", EMBEDDED_MODEL, before[0] / "out", "-q", "wint8")
    for name in ("model.norm.weight", "model.layers.3.self_attn.o_proj.weight"):
        broken = Checkpoint.read(EMBEDDED_MODEL)
        broken.tensors[name][5] = torch.inf
        assert name in refusal("quantize", broken.write(tmp_path / "broken"), out, "-q", "wint8")
    later = Checkpoint.read(sums)
    later.config["quantization_config"]["version"] = 2
    assert "version is 2" in refusal("inspect", later.write(tmp_path / "later"))


def update(server, folder):
    return server.http.post("/update_weights_from_disk", json={"model_path": str(folder)})


def test_updates_take_floats_or_codes_of_the_served_scheme(sums, device, tmp_path):
    trained = Checkpoint.read(EMBEDDED_MODEL)
    trained.tensors = {name: tensor * 1.1 for name, tensor in trained.tensors.items()}
    trained = trained.write(tmp_path / "trained")
    other = quantize(trained, tmp_path / "other", "-q", "w8a8")
    with serve(sums, *SMALL_ENGINE, "--device", device) as server:
        start = fingerprint_of(server)
        refusal = update(server, other)
        assert refusal.status_code == 400
        assert "was quantized for int8" in refusal.text
        assert fingerprint_of(server) == start
        assert update(server, trained).status_code == 200
        assert fingerprint_of(server) == fingerprint(trained, "--device", device, "-q", "w4afp8")
        assert update(server, sums).status_code == 200
        assert fingerprint_of(server) == start


@pytest.mark.parametrize("tied", [True, False])
def test_an_int8_head_goes_with_a_quantized_checkpoint_and_follows_updates(tied, device, tmp_path):
    def fp8(name, factor):
        model = Checkpoint.read(EMBEDDED_MODEL)
        model.tensors = {key: tensor * factor for key, tensor in model.tensors.items()}
        model.config["tie_word_embeddings"] = tied
        model.tensors["lm_head.weight"] = model.tensors["model.embed_tokens.weight"].clone()
        block_fp8(model)
        return model.write(tmp_path / name)

    flags = ("--device", device, "--lm-head-quantization", "int8")
    trained = fp8("trained", 1.1)
    with serve(fp8("start", 1), *SMALL_ENGINE, *flags) as server:
        assert update(server, trained).status_code == 200
        updated = fingerprint_of(server)
    assert updated == fingerprint(trained, *flags)
    assert updated.rollout != fingerprint(trained, "--device", device).rollout


def test_a_foreign_checkpoint_is_updated_with_floats(device, tmp_path):
    fp8, int4 = Checkpoint.read(EMBEDDED_MODEL), Checkpoint.read(EMBEDDED_MODEL)
    block_fp8(fp8)
    fastdeploy(int4, moe="w4afp8", block=128, group=128, dynamic=True)
    with serve(fp8.write(tmp_path / "fp8"), *SMALL_ENGINE, "--device", device) as server:
        start = fingerprint_of(server)
        assert update(server, EMBEDDED_MODEL).status_code == 200
        assert fingerprint_of(server) == start  # The test's writer quantizes as the server does.
    with serve(int4.write(tmp_path / "int4"), *SMALL_ENGINE, "--device", device) as server:
        start = fingerprint_of(server)
        assert update(server, EMBEDDED_MODEL).status_code == 200
        assert fingerprint_of(server).checksum != start.checksum
        assert update(server, tmp_path / "int4").status_code == 200
        assert fingerprint_of(server) == start
