"""Tiny models of every family, saved by transformers, are served as transformers runs them."""

from dataclasses import replace

import pytest
from e2e.agreement import assert_agrees
from e2e.random_models import TINY, make_model
from e2e.rollouts import roll_out

PLAIN = {"rope_theta": 1000.0}
STRETCHED = PLAIN | {"factor": 4.0, "original_max_position_embeddings": 64}
YARN = STRETCHED | {"rope_type": "yarn"}
LLAMA3 = STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}

ERNIE = {"moe_num_experts": 10, "moe_k": 3, "moe_intermediate_size": 72}
GLM = {"n_routed_experts": 12, "num_experts_per_tok": 4, "moe_intermediate_size": 136}
QWEN = {"num_experts": 9, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
GRANITE = {
    "num_local_experts": 7,
    "num_experts_per_tok": 3,
    "intermediate_size": 88,
    "embedding_multiplier": 1.5,
    "residual_multiplier": 0.7,
    "attention_multiplier": 0.2,
    "logits_scaling": 1.3,
}

# Each name is the model type, the layout of the experts' tensors, and what else the case covers.
CASES = {
    "ernie4_5_moe-published-tied": ERNIE | {"rope_parameters": PLAIN},
    "ernie4_5_moe-fused-untied_alternating_unshared": ERNIE
    | {
        "tie_word_embeddings": False,
        "num_hidden_layers": 4,
        "moe_layer_interval": 2,
        "moe_num_shared_experts": 0,
    },
    "glm4_moe-published-groups_qk_norm_biases": GLM
    | {
        "n_group": 4,
        "topk_group": 2,
        "use_qk_norm": True,
        "attention_bias": True,
        "routed_scaling_factor": 2.5,
    },
    "glm4_moe-fused-unnormalized_yarn": GLM
    | {"norm_topk_prob": False, "n_shared_experts": 2, "head_dim": 64, "rope_parameters": YARN},
    "qwen3_moe-published-yarn": QWEN | {"norm_topk_prob": True, "rope_parameters": YARN},
    "qwen3_moe-fused-unnormalized_biases_dense_middle": QWEN
    | {"norm_topk_prob": False, "attention_bias": True, "mlp_only_layers": [1]},
    "granitemoe-published-tied": GRANITE | {"tie_word_embeddings": True},
    "granitemoe-fused-biases": GRANITE | {"attention_bias": True},
    "llama-published-llama3_biases": {
        "num_attention_heads": 5,
        "num_key_value_heads": 5,
        "head_dim": 40,
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": LLAMA3,
    },
    "qwen3-published-tied_wide_heads": {"tie_word_embeddings": True, "head_dim": 80},
}


def serve_case(case, device, scratch):
    model_type, layout, _ = case.split("-")
    model = make_model(model_type, TINY | CASES[case])
    model.save_pretrained(scratch / "model", save_original_format=layout == "published")
    return model, roll_out(model, scratch / "model", scratch, "--device", device)


@pytest.mark.parametrize("case", CASES)
def test_agrees_with_transformers(case, device, tmp_path):
    assert_agrees(*serve_case(case, device, tmp_path))


def test_the_comparison_notices_small_faults(tmp_path):
    model, rollouts = serve_case("ernie4_5_moe-published-tied", "cpu", tmp_path)
    with pytest.raises(AssertionError, match="prefill"):
        assert_agrees(model, [replace(r, routes=r.routes.roll(1, dims=0)) for r in rollouts])

    # The bias has no part in forced routes, so only the judging of choices can see this one.
    bias = model.model.layers[-1].mlp.gate.moe_statics.e_score_correction_bias
    bias.copy_(bias.bfloat16())
    with pytest.raises(AssertionError, match="routes"):
        assert_agrees(model, rollouts)
