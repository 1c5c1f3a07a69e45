"""512 experts with top 10, from the router to every encoding."""

import pytest
from e2e.agreement import assert_agrees
from e2e.random_models import TINY, make_model
from e2e.rollouts import SMALL_ENGINE, roll_out
from harness.server import serve
from numpy.testing import assert_array_equal
from server.trace_forms import FLAGS, WAYS, Shape, Way

SHAPE = Shape(layers=3, dense_layers=1, experts=512, top_k=10)
SETTINGS = {"moe_num_experts": 512, "moe_k": 10, "moe_intermediate_size": 8}


@pytest.fixture(scope="module")
def checked(device, tmp_path_factory):
    """The model's folder, and a stored rollout whose routes transformers agrees with."""
    scratch = tmp_path_factory.mktemp("many_experts")
    # The judge of routes needs a width of at least the number of experts.
    model = make_model("ernie4_5_moe", TINY | SETTINGS | {"hidden_size": 520})
    model.save_pretrained(scratch / "model", save_original_format=False)
    rollouts = roll_out(model, scratch / "model", scratch, "--device", device)
    assert_agrees(model, rollouts)
    return scratch / "model", rollouts[0]


@pytest.mark.parametrize("flags", FLAGS)
def test_every_encoding_carries_ids_above_255(checked, device, flags):
    folder, rollout = checked
    prompt = rollout.tokens[: rollout.prompt_length].tolist()
    with serve(folder, *FLAGS[flags], *SMALL_ENGINE, "--device", device) as server:
        for path in (path for form, path in WAYS if form == flags):
            way = Way(server, flags, path, SHAPE)
            ((output, trace),) = way.roll_out(prompt, seed=0, max_tokens=10, ignore_eos=True)
            total = len(prompt) + 10
            assert prompt + output == rollout.tokens[:total].tolist()
            assert_array_equal(trace, rollout.routes[: total - 1].numpy())
            assert trace.max() > 255
