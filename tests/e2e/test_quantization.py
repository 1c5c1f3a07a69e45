"""Each --quantization computes what its emulation in PyTorch does."""

import pytest
from e2e.agreement import closeness_to_emulation
from e2e.emulation import QUANTIZATIONS
from e2e.random_models import TINY, damped, make_model
from e2e.rollouts import roll_out

MODEL = TINY | {
    "num_hidden_layers": 2,
    "n_routed_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 136,
    "attention_bias": True,
}

# A server that did not quantize would score 1, and one that quantized in another way about 0.7.
LEAST_CLOSENESS = 1.5


@pytest.fixture
def model(tmp_path):
    """Also saved, as `model` in the test's folder."""
    model = make_model("glm4_moe", MODEL)
    with damped(model, routed=1 / 4, others=1 / 8):
        model.save_pretrained(tmp_path / "model")
        yield model


@pytest.mark.parametrize("quantization", QUANTIZATIONS)
def test_follows_the_emulation(quantization, model, device, tmp_path):
    flags = ["--device", device, "--quantization", *quantization.split()]
    rollouts = roll_out(model, tmp_path / "model", tmp_path, *flags)
    closeness = closeness_to_emulation(model, rollouts, quantization, device)
    assert closeness >= LEAST_CLOSENESS
    if quantization.startswith("w4afp8"):  # The two group sizes differ in activations alone.
        (other,) = {name for name in QUANTIZATIONS if "w4afp8" in name} - {quantization}
        assert closeness > closeness_to_emulation(model, rollouts, other, device)


def test_the_comparison_notices_a_server_that_does_not_quantize(model, tmp_path):
    rollouts = roll_out(model, tmp_path / "model", tmp_path, "--device", "cpu")
    for quantization in QUANTIZATIONS:
        assert closeness_to_emulation(model, rollouts, quantization, "cpu") < LEAST_CLOSENESS
