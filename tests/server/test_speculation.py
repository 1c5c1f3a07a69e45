"""Speculation through HTTP, with the embedded model's trained draft layer."""

import json
import shutil
import subprocess

import pytest
from harness import EMBEDDED_MODEL, program, serve
from safetensors.torch import load_file, save_file
from server.calls import COMPLETIONS, PROMPT, SGLANG, metrics, pieces_of, stream

CONFIGS = {
    "mtp-1": {"method": "mtp"},
    "mtp-3": {"method": "mtp", "num_speculative_tokens": 3},
    "ngram": {"method": "ngram", "num_speculative_tokens": 3},
    "with_ngram": {"method": "mtp", "num_speculative_tokens": 3, "mtp_strategy": "with_ngram"},
}
SAMPLING = {
    "greedy": {"temperature": 0},
    "temperature 1": {"temperature": 1},
    "penalties": {"top_p": 0.9, "repetition_penalty": 1.2, "frequency_penalty": 0.3},
    "stop string": {"stop": [" and", "="]},
}
# Pairs that the model was not trained on.
PROMPTS = [
    f"<s>User: {wording.format(*divmod(pair, 100))}\nAssistant: "
    for pair in range(13, 10_000, 13 * 31)
    for wording in ["What is {} + {}?", "What is {} plus {}?", "Add {} and {}.", "Compute {} + {}."]
]
# The draft layer was taught two drafts deep; a broken one guesses next to nothing.
LEAST_ACCEPTANCE = {"mtp-1": 0.8, "mtp-3": 0.6, "ngram": 0.1, "with_ngram": 0.5}


def start(device, *flags):
    return serve("--device", device, "--threads", 1, "--enable-return-routed-experts", *flags)


def roll_out(server, sampling):
    """Each reply, and apart from it its steps, drafts and accepted drafts."""
    replies = server.post(
        SGLANG,
        text=PROMPTS,
        sampling_params=[
            {"max_new_tokens": 32, "sampling_seed": i} | sampling for i in range(len(PROMPTS))
        ],
        return_logprob=True,
        return_routed_experts=True,
    )
    keys = ["spec_verify_ct", "spec_draft_token_num", "spec_accept_token_num"]
    for reply in replies:
        del reply["meta_info"]["id"]
    return replies, [[reply["meta_info"].pop(key, None) for key in keys] for reply in replies]


def streamed_tokens(server):
    """For each choice, its text and each token with its log-probability and top list."""
    events = stream(server, COMPLETIONS, prompt=PROMPT, n=3, seed=5, logprobs=2, max_tokens=32)
    choices = []
    for index in range(3):
        pieces = pieces_of(events, index)
        lists = [
            [entry for piece in pieces for entry in piece["logprobs"][key]]
            for key in ["tokens", "token_logprobs", "top_logprobs", "text_offset"]
        ]
        choices.append(("".join(piece["text"] for piece in pieces), lists))
    return choices


@pytest.fixture(scope="module")
def reference(device):
    with start(device) as server:
        replies = {name: roll_out(server, sampling)[0] for name, sampling in SAMPLING.items()}
        return replies, streamed_tokens(server)


@pytest.mark.parametrize("config", CONFIGS)
def test_drafts_are_accepted_and_counted_and_change_nothing(config, device, reference):
    expected_replies, expected_stream = reference
    pinned = json.dumps(CONFIGS[config] | {"adaptive": False})
    with start(device, "--speculative-config", pinned) as server:
        all_drafts = all_accepted = 0
        for name, sampling in SAMPLING.items():
            replies, counts = roll_out(server, sampling)
            assert replies == expected_replies[name]
            steps, drafts, accepted = map(sum, zip(*counts, strict=True))
            tokens = sum(reply["meta_info"]["completion_tokens"] for reply in replies)
            assert tokens == len(replies) + steps + accepted
            print(f"{config}, {name}: {accepted / max(drafts, 1):.1%} of {drafts} drafts,", end=" ")
            print(f"{1 + accepted / steps:.2f} tokens a step")
            if name in ("greedy", "temperature 1"):
                assert accepted / drafts > LEAST_ACCEPTANCE[config]
            all_drafts += drafts
            all_accepted += accepted
        totals = metrics(server)
        assert totals["fastdeploy:spec_decode_num_draft_tokens_total"] == all_drafts
        assert totals["fastdeploy:spec_decode_num_accepted_tokens_total"] == all_accepted
        assert streamed_tokens(server) == expected_stream


def test_a_checkpoint_without_the_draft_layer_is_refused_until_its_folder_is_named(tmp_path):
    model = shutil.copytree(EMBEDDED_MODEL, tmp_path / "model")
    tensors = load_file(EMBEDDED_MODEL / "model.safetensors")
    draft = {name: tensors.pop(name) for name in list(tensors) if "mtp_" in name}
    save_file(tensors, model / "model.safetensors")
    (tmp_path / "mtp").mkdir()
    save_file(draft, tmp_path / "mtp" / "model.safetensors")

    def generate(**keys):
        config = json.dumps({"method": "mtp"} | keys)
        command = [program(), "generate", model, "Add 27 and 45.", "--speculative-config", config]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    refused = generate()
    assert refused.returncode == 1
    assert "model.mtp_" in refused.stderr
    assert "Adding 27 and 45" in generate(model=str(tmp_path / "mtp")).stdout
