"""vLLM's /inference/v1/generate, as prime-rl uses it, and the sampling mask."""

import numpy as np
import pytest
from harness.server import serve
from server.calls import (
    COMPLETIONS,
    CONTEXT,
    VLLM,
    complete,
    distribution,
    error_of,
    log_softmax,
    pieces_of,
    stream,
)

IDS = [1, 270, 271, 272, 273]
PARAMS = {"seed": 1, "temperature": 3, "top_k": 4, "max_tokens": 12, "ignore_eos": True}


@pytest.fixture(scope="module")
def masking_server():
    with serve("--enable-keep-sampling-mask", "--threads", 1) as running:
        yield running


def generate(server, ids=IDS, **params):
    return server.post(VLLM, model="default", token_ids=ids, priority=3, sampling_params=params)


def test_tokens_and_raw_logprobs_are_those_of_a_completion(server):
    expected = complete(server, prompt=IDS, logprobs=0, **PARAMS)
    reply = generate(server, logprobs=1, **PARAMS)
    (choice,) = reply["choices"]
    assert (choice["token_ids"], choice["finish_reason"]) == (expected["token_ids"], "length")
    entries = choice["logprobs"]["content"]
    assert [e["token"] for e in entries] == [f"token_id:{t}" for t in choice["token_ids"]]
    assert [e["token_id"] for e in entries] == choice["token_ids"]
    assert [e["logprob"] for e in entries] == expected["logprobs"]["token_logprobs"]
    assert (choice["routed_experts"], reply["prompt_logprobs"]) == (None, None)
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (5, 12)


def test_without_a_limit_the_context_ends_it(server):
    (choice,) = generate(server, [5] * (CONTEXT - 20), ignore_eos=True)["choices"]
    assert (len(choice["token_ids"]), choice["logprobs"]) == (20, None)


def test_each_prompt_score_starts_with_the_prompts_own_token(server):
    raw = complete(server, prompt=IDS, max_tokens=0, echo=True, logprobs=0)["logprobs"]
    first, *rest = generate(server, max_tokens=1, prompt_logprobs=1)["prompt_logprobs"]
    own = [next(iter(entry.items())) for entry in rest]
    assert [int(token) for token, _ in own] == IDS[1:]
    assert [first] + [score["logprob"] for _, score in own] == raw["token_logprobs"]


def test_the_salt_and_the_switch_for_ids_count_in_either_place(server):
    ids, fields = [9] * 200, {"cache_salt": "vllm", "return_token_ids": True}
    replies = [
        generate(server, ids, max_tokens=1),
        generate(server, ids, max_tokens=1, **fields),
        server.post(VLLM, token_ids=ids, sampling_params={"max_tokens": 1}, **fields),
    ]
    assert [r["usage"]["prompt_tokens_details"]["cached_tokens"] for r in replies] == [0, 0, 192]
    assert [r.get("prompt_token_ids") for r in replies] == [None, ids, ids]


def test_a_stream_joins_to_the_whole_reply(masking_server):
    body = {"token_ids": IDS, "sampling_params": PARAMS | {"n": 2, "logprobs": 1}}
    whole = masking_server.post(VLLM, **body)
    *events, last = stream(masking_server, VLLM, **body, stream_options={"include_usage": True})
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    for choice in whole["choices"]:
        pieces = pieces_of(events, choice["index"])
        for key in ("token_ids", "sampling_mask"):
            assert [item for piece in pieces for item in piece[key]] == choice[key]
        assert [e for p in pieces for e in p["logprobs"]["content"]] == choice["logprobs"][
            "content"
        ]
        assert pieces[-1]["finish_reason"] == "length"


def test_a_mask_holds_the_tokens_that_logprobs_are_normalised_over(server, masking_server):
    (choice,) = generate(masking_server, logprobs=0, **PARAMS)["choices"]
    pairs = zip(choice["sampling_mask"], choice["logprobs"]["content"], strict=True)
    for position, (kept, entry) in enumerate(pairs):
        raw = distribution(server, prompt=IDS + choice["token_ids"][:position])
        assert kept == sorted(np.argsort(-raw)[:4])
        expected = log_softmax(raw[kept] / 3)[kept.index(entry["token_id"])]
        assert entry["logprob"] == pytest.approx(expected, abs=1e-4)

    assert (
        complete(masking_server, prompt=IDS, **PARAMS)["sampling_mask"] == choice["sampling_mask"]
    )
    pieces = pieces_of(stream(masking_server, COMPLETIONS, prompt=IDS, **PARAMS), 0)
    assert [kept for piece in pieces for kept in piece["sampling_mask"]] == choice["sampling_mask"]
    assert complete(masking_server, top_k=0)["sampling_mask"] is None


@pytest.mark.parametrize(
    ("field", "value", "param"),
    [
        ("token_ids", [], "token_ids"),
        ("token_ids", [-1], "token_ids"),
        ("token_ids", [5] * CONTEXT, "token_ids"),
        ("sampling_params", 3, "sampling_params"),
        ("sampling_params", {"logprobs": -1}, "sampling_params.logprobs"),
        ("sampling_params", {"bad_words": ["x"]}, "sampling_params.bad_words"),
        ("features", {"mm_hashes": {}}, "features"),
        ("output_mode", "text", "output_mode"),
    ],
    ids=lambda case: str(case)[:24],
)
def test_a_bad_field_is_named(server, field, value, param):
    error = error_of(server.http.post(VLLM, json={"token_ids": IDS, field: value}))
    assert error["param"] == param
    assert param in error["message"]
