"""`replay` on tiny models of every MoE family. The reference is each model's own routing."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch
from e2e.random_models import TINY, make_model
from waybill import RoutingShape, TraceError, find_mismatch, replay, routing_shape

SMALL = TINY | {"hidden_size": 32, "intermediate_size": 16, "head_dim": 8}
EXPERTS, TOP_K = 8, 3
MOE = {"num_experts_per_tok": TOP_K, "moe_intermediate_size": 16}
GLM = MOE | {"n_routed_experts": EXPERTS, "n_group": 4, "topk_group": 2}
QWEN = MOE | {"num_experts": EXPERTS, "mlp_only_layers": [1]}

# Each model's settings, and its MoE layers.
CASES = {
    "ernie4_5_moe": (MOE | {"moe_num_experts": EXPERTS, "moe_k": TOP_K}, (1, 2)),
    "glm4_moe": (GLM | {"routed_scaling_factor": 2.5}, (1, 2)),
    "glm4_moe-unnormalized": (GLM | {"norm_topk_prob": False}, (1, 2)),
    "qwen3_moe": (QWEN | {"norm_topk_prob": True}, (0, 2)),
    "qwen3_moe-unnormalized": (QWEN | {"norm_topk_prob": False}, (0, 2)),
    "granitemoe": ({"num_local_experts": EXPERTS, "num_experts_per_tok": TOP_K}, (0, 1, 2)),
}
TOKENS = torch.arange(7, 19)[None] ** 2 % SMALL["vocab_size"]


def trainable(case):
    model = make_model(case.split("-")[0], SMALL | CASES[case][0])
    return model.float().train().requires_grad_(True)


@pytest.fixture(params=CASES)
def model(request):
    return trainable(request.param)


@pytest.fixture
def ernie():
    return trainable("ernie4_5_moe")


def random_trace(model, rows, seed=0):
    scores = np.random.default_rng(seed).random(
        (rows, len(routing_shape(model).moe_layers), EXPERTS)
    )
    return scores.argsort()[..., :TOP_K]


def run(model, tokens, **inputs):
    """The logits, and the ids that the experts were called with, as [batch, tokens, layers, K]."""
    ran = []
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if name.endswith(".experts"):
                hooks.enter_context(module.register_forward_pre_hook(lambda _, a: ran.append(a[1])))
        logits = model(tokens, use_cache=False, **inputs).logits
    return logits, torch.stack(ran, dim=1).unflatten(0, tokens.shape).numpy()


def gradients(model, logits):
    model.zero_grad()
    logits.log_softmax(-1)[..., 5].sum().backward()
    return {n: p.grad.clone() for n, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("case", CASES)
def test_the_shape_is_read_through_a_wrapper(case):
    wrapped = torch.nn.ModuleDict({"policy": trainable(case)})
    assert routing_shape(wrapped) == RoutingShape(3, CASES[case][1], EXPERTS, TOP_K)


def test_replaying_its_own_routes_changes_no_logit_and_no_gradient(model):
    logits, routes = run(model, TOKENS)
    with replay(model, routes[0, :, :, ::-1]):
        replayed, _ = run(model, TOKENS)
    torch.testing.assert_close(replayed, logits, atol=1e-4, rtol=1e-4)
    expected = gradients(model, logits)
    torch.testing.assert_close(gradients(model, replayed), expected, atol=1e-3, rtol=1e-3)


def test_other_routes_are_taken_and_train_the_routers(model):
    trace = random_trace(model, 11)
    _, before = run(model, TOKENS)
    with replay(model, torch.tensor(trace)):
        logits, ran = run(model, TOKENS)
    assert (ran[0, :-1] == trace).all()
    routers = [
        g
        for n, g in gradients(model, logits).items()
        if n.endswith(("gate.weight", "router.weight"))
    ]
    assert len(routers) == trace.shape[1]
    assert all(gradient.abs().sum(-1).min() > 0 for gradient in routers)
    assert (run(model, TOKENS)[1] == before).all()


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_batch_equals_its_sequences_alone(model, side):
    lengths = 12, 5, 1
    traces = [random_trace(model, length - 1, seed=length) for length in lengths]
    mask = (torch.arange(12) < torch.tensor(lengths)[:, None]).flip([1] if side == "left" else [])
    tokens = torch.zeros(3, 12, dtype=torch.long)
    tokens[mask] = torch.cat([TOKENS[0, :length] for length in lengths])
    with replay(model, traces, mask) as routes:
        logits, ran = run(model, tokens, attention_mask=mask, position_ids=mask.cumsum(1) - 1)
    for i, (length, trace) in enumerate(zip(lengths, traces, strict=True)):
        with replay(model, trace) as alone:
            expected, _ = run(model, TOKENS[:, :length])
        assert (ran[i, mask[i]][:-1] == trace).all()
        torch.testing.assert_close(logits[i, mask[i]], expected[0], atol=1e-4, rtol=1e-4)
        assert find_mismatch(routes.own_routes()[i], alone.own_routes()[0]) is None


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_recompute_with_their_own_batchs_routes(model, reentrant):
    first, second = random_trace(model, 11, seed=1), random_trace(model, 11, seed=2)
    with replay(model, first):
        expected = gradients(model, run(model, TOKENS)[0])
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with replay(model, first):
        inside, after, amid_another = (run(model, TOKENS)[0] for _ in range(3))
        torch.testing.assert_close(gradients(model, inside), expected)
    torch.testing.assert_close(gradients(model, after), expected)
    with replay(model, second):
        torch.testing.assert_close(gradients(model, amid_another), expected)


def test_rows_of_minus_one_are_left_to_the_router(ernie):
    trace = random_trace(ernie, 12)
    trace[4] = -1
    with replay(ernie, trace) as routes:
        _, ran = run(ernie, TOKENS)
    trace[4] = routes.own_routes()[0][4]
    assert (ran[0] == trace).all()


def test_observing_finds_where_a_trace_was_altered(ernie):
    _, (trace,) = run(ernie, TOKENS)
    own = trace.copy()
    trace[6, 1, 0] = min(set(range(EXPERTS)) - set(trace[6, 1]))
    with replay(ernie, trace, force=False) as routes:
        assert (run(ernie, TOKENS)[1][0] == own).all()
    mismatch = find_mismatch(trace, routes.own_routes()[0])
    assert (mismatch.position, mismatch.moe_layer) == (6, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda t: [t[:9]], "given 12 tokens"),
        (lambda t: [[t, t]], "2 sequence"),
        (lambda t: [[t, t[:4]]], "attention_mask"),
        (lambda t: [t[:4], torch.ones(1, 12)], "12 tokens, but its trace has 4 rows"),
        (lambda t: [t, torch.ones(2, 12)], "for 1 trace"),
        (lambda t: [t[:, :1]], r"shape \(rows, 2, 3\)"),
        (lambda t: [t[:, :, :2]], r"shape \(rows, 2, 3\)"),
        (lambda t: [t + 1], "distinct experts below 8"),
        (lambda t: [t * 0], "distinct experts below 8"),
        (lambda t: [t * 1.0], "integers"),
    ],
)
def test_a_trace_that_does_not_fit_is_refused(ernie, arguments, message):
    _, before = run(ernie, TOKENS)
    with (
        pytest.raises(TraceError, match=message),
        replay(ernie, *arguments(random_trace(ernie, 11))),
    ):
        run(ernie, TOKENS)
    assert (run(ernie, TOKENS)[1] == before).all()


def test_a_dense_model_is_refused():
    with pytest.raises(TraceError, match="LlamaForCausalLM has no router"):
        routing_shape(make_model("llama", SMALL | {"hidden_size": 48}))
