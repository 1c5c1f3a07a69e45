"""Trained models answer well, and as transformers runs them."""

import re

import pytest
import torch
from e2e.agreement import assert_agrees
from e2e.rollouts import SMALL_ENGINE, complete, make_rollout, prompt_scores, token_id
from harness import EMBEDDED_MODEL, hub_model, read_trace, replay_flags, serve
from transformers import AutoModelForCausalLM, AutoTokenizer

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

# The embedded model was not trained on these pairs.
HELD_OUT = [divmod(number, 100) for number in range(0, 10_000, 39)]


def load(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    return model, AutoTokenizer.from_pretrained(folder)


def encode_chat(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def ask_sum(a, b):
    return [{"role": "user", "content": f"What is {a} + {b}?"}]


def test_granite_answers_the_openai_client_as_transformers_would(tmp_path):
    folder = hub_model(GRANITE)
    messages = [
        {"role": "system", "content": "Answer in one whole sentence."},
        {
            "role": "user",
            "content": "What is the capital of France, and which river runs through it?",
        },
    ]
    with serve(GRANITE, *SMALL_ENGINE, *replay_flags(tmp_path)) as server:
        reply = server.openai.chat.completions.create(
            model=GRANITE,
            messages=messages,
            temperature=0,
            max_tokens=64,
            logprobs=True,
            top_logprobs=20,
            user="capital",
            extra_body={
                "prompt_logprobs": 20,
                "return_token_ids": True,
                "return_tokens_as_token_ids": True,
            },
        )
    (choice,) = reply.choices
    print(choice.message.content)
    assert "Paris" in choice.message.content
    assert "Seine" in choice.message.content
    assert choice.finish_reason == "stop"

    model, tokenizer = load(folder)
    assert reply.prompt_token_ids == encode_chat(tokenizer, messages)
    assert choice.message.content == tokenizer.decode(choice.token_ids, skip_special_tokens=True)
    scores = prompt_scores(reply.prompt_logprobs)
    for entry in choice.logprobs.content:
        scores.append({token_id(top.token): top.logprob for top in entry.top_logprobs})
    routes = torch.tensor(read_trace(tmp_path, "capital"))
    assert_agrees(model, [make_rollout(reply.prompt_token_ids, choice.token_ids, scores, routes)])


@pytest.fixture(scope="module")
def embedded(device, tmp_path_factory):
    """A server that was given no model, and its trace store."""
    store = tmp_path_factory.mktemp("traces")
    with serve("--device", device, *SMALL_ENGINE, *replay_flags(store)) as server:
        yield server, store


def test_the_embedded_model_is_right_half_the_time_and_uses_every_expert(embedded):
    server, store = embedded
    right, traces = 0, []
    for seed, (a, b) in enumerate(HELD_OUT):
        body = {"messages": ask_sum(a, b), "seed": seed, "max_tokens": 24, "user": f"sum-{seed}"}
        text = server.post("/v1/chat/completions", **body)["choices"][0]["message"]["content"]
        right += re.findall(r"[0-9]+", text)[-1:] == [str(a + b)]
        traces.append(torch.tensor(read_trace(store, body["user"])))
    print(f"right {right} times of {len(HELD_OUT)}")
    assert 0.4 <= right / len(HELD_OUT) <= 0.6
    for layer in torch.cat(traces).unbind(1):
        load_of_expert = layer.flatten().bincount(minlength=8).float()
        assert load_of_expert.min() > load_of_expert.mean() / 2


def test_the_embedded_model_agrees_with_transformers(embedded):
    model, tokenizer = load(EMBEDDED_MODEL)
    prompts = [encode_chat(tokenizer, ask_sum(a, b)) for a, b in HELD_OUT[::32]]
    rollouts = [
        complete(*embedded, f"scored-{seed}", prompt, seed=seed, max_tokens=24, logprobs=20)
        for seed, prompt in enumerate(prompts)
    ]
    assert_agrees(model, rollouts)
