"""Draft logits are those of transformers' MtpModel, whatever the cache held before."""

import json
import subprocess

import pytest
import torch
from e2e.agreement import ERROR_BOUND, in_float32, rms
from e2e.random_models import TINY, make_model
from harness.locations import program
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel
from waybill.routers import find_routers

SETTINGS = {
    "ernie4_5_moe": {"moe_num_experts": 6, "moe_k": 3, "moe_intermediate_size": 72},
    "glm4_moe": {
        "n_routed_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 72,
        "use_qk_norm": True,
        "attention_bias": True,
        "routed_scaling_factor": 2.5,
    },
}

# Where the published checkpoints keep each module of an MtpLayer.
GLM_LAYER = f"model.layers.{TINY['num_hidden_layers']}."
PUBLISHED = {
    "ernie4_5_moe": {
        "enorm": "model.mtp_emb_norm.0.",
        "hnorm": "model.mtp_hidden_norm.0.",
        "eh_proj": "model.mtp_linear_proj.0.",
        "mtp_block": "model.mtp_block.0.",
    },
    "glm4_moe": {
        "enorm": GLM_LAYER + "enorm.",
        "hnorm": GLM_LAYER + "hnorm.",
        "eh_proj": GLM_LAYER + "eh_proj.",
        "mtp_block": GLM_LAYER,
        "post_norm": GLM_LAYER + "shared_head.norm.",
    },
}

PAGE = 64
PROMPT = torch.randint(TINY["vocab_size"], (130,), generator=torch.manual_seed(1)).tolist()


def make_draft(model):
    model.config.num_mtp_layers = 1
    draft = MtpModel(model, 1).eval().requires_grad_(False)
    layer = draft.layers[0].bfloat16()
    for name, tensor in layer.state_dict().items():
        tensor.normal_(*((1.0, 0.3) if "norm" in name else (0.0, tensor.shape[-1] ** -0.5)))
    if "post_norm" not in PUBLISHED[model.config.model_type]:
        layer.post_norm = model.model.norm
    # The draft's routes cannot be replayed, so a bias decides them, and no near-tie can.
    for router in (*find_routers(model).values(), *find_routers(draft).values()):
        (bias,) = (t for name, t in router.state_dict().items() if name.endswith("bias"))
        bias.copy_(2 * torch.randperm(bias.numel()))
    return draft


@pytest.fixture(scope="module", params=SETTINGS)
def saved(request, tmp_path_factory):
    """A model, its draft, and a folder that holds both."""
    folder = tmp_path_factory.mktemp(request.param)
    model = make_model(request.param, TINY | SETTINGS[request.param])
    draft = make_draft(model)
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for module, prefix in PUBLISHED[request.param].items():
        tensors |= getattr(draft.layers[0], module).state_dict(prefix=prefix)
    save_file(tensors, folder / "model.safetensors")
    return model, draft, folder


def run(folder, device, *steps):
    """Each step is a sequence, the first position to compute, and its pages."""
    calls = json.dumps([dict(zip(("tokens", "first", "pages"), s, strict=True)) for s in steps])
    command = [program("draft_driver"), folder, device]
    output = subprocess.run(command, input=calls, text=True, stdout=subprocess.PIPE, check=True)
    return json.loads(output.stdout)


def reference_logits(model, draft, prompt, answer):
    """Of each draft, given the answer's token and its drafts before that one."""
    tokens = torch.tensor([[*prompt, answer["token"], *answer["drafts"]]])
    states = model.model(tokens[:, : len(prompt)], use_cache=False).last_hidden_state
    outputs, logits = [], []
    with draft.layers[0].register_forward_hook(lambda _, __, output: outputs.append(output)):
        for _ in answer["drafts"]:
            following = tokens[:, 1 : states.shape[1] + 1]
            positions = 1 + torch.arange(states.shape[1])[None]
            logits.append(draft(following, states, torch.ones_like(following), positions, None)[1])
            states = torch.cat([states, outputs[-1][:, -1:]], dim=1)
    return torch.cat(logits).squeeze(1).float()


def test_chained_drafts_agree_with_transformers(saved, device):
    model, draft, folder = saved
    prompts = [PROMPT[:length] for length in (1, 9, PAGE - 3, PAGE, 2 * PAGE + 2)]
    answers = run(folder, device, *((prompt, 0, [2, 0, 1]) for prompt in prompts))
    served = torch.tensor([answer["logits"] for answer in answers])
    assert served.argmax(-1).tolist() == [answer["drafts"] for answer in answers]

    def reference():
        pairs = zip(prompts, answers, strict=True)
        return torch.stack([reference_logits(model, draft, *pair) for pair in pairs])

    rounded = reference()
    with in_float32(model), in_float32(draft):
        exact = reference()
    for depth in range(served.shape[1]):
        ours, theirs = rms((served - exact)[:, depth]), rms((rounded - exact)[:, depth])
        print(f"draft {depth}: RMS error {ours:.5f}, bf16's {theirs:.5f}")
        assert ours <= ERROR_BOUND * theirs, f"draft {depth}"


@pytest.mark.parametrize("own_tokens", [1, 20])
def test_prompts_that_part_at_a_page_boundary_draft_alike_warm_and_cold(saved, device, own_tokens):
    first = PROMPT[:100]
    second = PROMPT[:PAGE] + PROMPT[-own_tokens:]
    assert first[PAGE] != second[PAGE]
    first_cold, warm, cold, first_again = run(
        saved[2],
        device,
        (first, 0, [0, 1]),
        # The draft's first slot of its own page needs the state of the position before.
        (second, PAGE - 1, [0, 2]),
        (second, 0, [3, 4]),
        (first, len(first) - 1, [0, 1]),
    )
    assert warm == cold
    assert first_again == first_cold
    assert warm["logits"] != first_cold["logits"]
