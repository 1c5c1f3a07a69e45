"""SGLang's /generate and meta_info, as slime, miles and AReaL use them."""

import base64
from itertools import pairwise

import numpy as np
import pytest
from server.calls import (
    CHAT,
    CONTEXT,
    EOS,
    PROMPT,
    QUESTION,
    SGLANG,
    VOCABULARY,
    complete,
    distribution,
    error_of,
    log_softmax,
    stream,
)

IDS = [1, 270, 271, 272, 273]
KEPT_SETS = {"custom_params": {"return_top_p_token_ids": True}}


def generate(server, params, **fields):
    body = {"input_ids": IDS, "sampling_params": params, "return_logprob": True} | fields
    return server.post(SGLANG, **body)


def kept_sets(meta):
    ids, offsets = (
        np.frombuffer(base64.b64decode(meta[key]), "<i4").tolist()
        for key in ("top_p_token_ids", "top_p_token_offsets")
    )
    assert (offsets[0], offsets[-1]) == (0, len(ids))
    return [ids[start:end] for start, end in pairwise(offsets)]


def test_a_reply_has_sglangs_shape(server):
    expected = complete(server, temperature=0, max_tokens=2, logprobs=0)
    ids, values = expected["token_ids"], expected["logprobs"]["token_logprobs"]
    params = {"temperature": 0, "max_new_tokens": 2, "spaces_between_special_tokens": False}
    reply = generate(server, params, input_ids=None, text=PROMPT, rid="r", model="any")
    assert reply["text"] == "The sum"
    assert reply["output_ids"] == ids
    required = {
        "id": "r",
        "finish_reason": {"type": "length", "length": 2},
        "prompt_tokens": len(expected["prompt_token_ids"]),
        "completion_tokens": 2,
        "cached_tokens": 0,
        "weight_version": "0",
        "input_token_logprobs": [],
        "output_token_logprobs": [[values[0], ids[0], None], [values[1], ids[1], None]],
    }
    assert {key: reply["meta_info"][key] for key in required} == required


@pytest.mark.parametrize(("stop", "matched"), [(None, EOS), (["of 2"], "of 2")])
def test_an_ending_says_what_matched(server, stop, matched):
    params = {"temperature": 0, "stop": stop, "no_stop_trim": True, "skip_special_tokens": False}
    reply = generate(server, params, input_ids=None, text=PROMPT)
    assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": matched}
    assert reply["text"].endswith("of 2" if stop else "</s>")


def test_the_limit_is_128_unless_it_is_null(server):
    assert len(generate(server, {"ignore_eos": True})["output_ids"]) == 128
    params = {"ignore_eos": True, "max_new_tokens": None}
    assert len(generate(server, params, input_ids=[5] * (CONTEXT - 130))["output_ids"]) == 130


@pytest.mark.parametrize("temperature", [0, 0.6])
def test_logprobs_follow_the_temperature_but_not_the_cuts(server, temperature):
    expected = log_softmax(distribution(server, prompt=IDS) / (temperature or 1))
    params = {"temperature": temperature, "top_k": 2, "max_new_tokens": 1}
    meta = generate(server, params, top_logprobs_num=4, token_ids_logprob=[9, 7])["meta_info"]
    (tops,), (probes,) = meta["output_top_logprobs"], meta["output_token_ids_logprobs"]
    assert [token for _, token, _ in tops] == np.argsort(-expected)[:4].tolist()
    assert [token for _, token, _ in probes] == [9, 7]
    for value, token, _ in meta["output_token_logprobs"] + tops + probes:
        assert value == pytest.approx(expected[token], abs=1e-4)


def test_kept_sets_are_the_nucleus_that_logprobs_are_normalised_over(server):
    params = {"temperature": 3, "top_p": 0.7, "max_new_tokens": 6, "ignore_eos": True}
    reply = generate(server, params | KEPT_SETS | {"sampling_seed": 1})
    meta = reply["meta_info"]
    pairs = zip(kept_sets(meta), meta["output_token_logprobs"], strict=True)
    for position, (kept, (value, token, _)) in enumerate(pairs):
        scaled = log_softmax(distribution(server, prompt=IDS + reply["output_ids"][:position]) / 3)
        order = np.argsort(-scaled)
        nucleus = order[: np.searchsorted(np.exp(scaled[order]).cumsum(), 0.7) + 1]
        assert kept == sorted(nucleus)
        assert value == pytest.approx(scaled[token] - np.logaddexp.reduce(scaled[kept]), abs=1e-4)


def test_a_greedy_draw_keeps_its_token_and_an_uncut_one_has_no_sets(server):
    greedy = generate(server, {"temperature": 0, "max_new_tokens": 3} | KEPT_SETS)
    assert kept_sets(greedy["meta_info"]) == [[token] for token in greedy["output_ids"]]
    uncut = generate(server, {"top_k": 10**8, "max_new_tokens": 3} | KEPT_SETS)
    assert "top_p_token_ids" not in uncut["meta_info"]


@pytest.mark.parametrize("start", [0, 1, 130, 199, 200])
def test_input_logprobs_begin_unscored_whatever_is_cached(server, start):
    ids = [5 + i % 50 for i in range(200)]
    raw = complete(server, prompt=ids, max_tokens=0, echo=True, logprobs=0)["logprobs"]
    asked = {"logprob_start_len": start, "top_logprobs_num": 2, "token_ids_logprob": [7]}
    params = {"max_new_tokens": 0, "temperature": 0.5}
    meta = generate(server, params, input_ids=ids, **asked)["meta_info"]
    expected = [[raw["token_logprobs"][i] if i > start else None, ids[i], None] for i in range(200)]
    assert meta["input_token_logprobs"] == expected[start:]
    for key, size in (("input_top_logprobs", 2), ("input_token_ids_logprobs", 1)):
        sizes = [entry and len(entry) for entry in meta[key]]
        assert sizes == [size if i > start else None for i in range(start, 200)]


def test_logprobs_can_spell_their_tokens(server):
    fields = {"input_ids": None, "text": PROMPT, "return_text_in_logprobs": True}
    meta = generate(server, {"temperature": 0, "max_new_tokens": 2}, **fields)["meta_info"]
    assert [text for _, _, text in meta["output_token_logprobs"]] == ["The", " sum"]


def test_each_prompt_of_a_batch_has_its_own_settings(server):
    items = [
        {
            "input_ids": IDS[: 3 + i],
            "sampling_params": {"sampling_seed": i, "temperature": 2 + i, "max_new_tokens": 4 + i},
            "rid": f"r{i}",
            "return_logprob": i > 0,
            "logprob_start_len": i,
            "top_logprobs_num": i,
            "token_ids_logprob": [i],
        }
        for i in range(3)
    ]
    batch = {key: [item[key] for item in items] for key in items[0]}
    assert server.post(SGLANG, **batch) == [server.post(SGLANG, **item) for item in items]


def test_several_samples_make_a_list_and_follow_the_seed(server):
    params = {"n": 3, "temperature": 5, "ignore_eos": True}
    replies = generate(server, params | {"sampling_seed": 4, "max_new_tokens": 8})
    last = complete(server, prompt=IDS, seed=4, max_tokens=8, **params | {"n": 1})
    assert replies[0]["output_ids"] == last["token_ids"]
    assert len({tuple(reply["output_ids"]) for reply in replies}) == 3


def test_a_stream_is_cumulative_and_ends_with_the_whole_reply(server):
    params = {"sampling_seed": 2, "top_p": 0.9, "max_new_tokens": 60, "ignore_eos": True}
    body = {"input_ids": [IDS, IDS[:2]], "sampling_params": params | KEPT_SETS}
    body |= {"rid": "s", "return_logprob": True}
    events = stream(server, SGLANG, **body)
    for index, whole in enumerate(server.post(SGLANG, **body)):
        *earlier, last = (event for event in events if event["index"] == index)
        assert last == whole | {"index": index}
        for event in earlier:
            meta, count = event["meta_info"], len(event["output_ids"])
            assert meta["finish_reason"] is None
            assert whole["text"].startswith(event["text"])
            assert (
                meta["output_token_logprobs"] == last["meta_info"]["output_token_logprobs"][:count]
            )
            assert kept_sets(meta) == kept_sets(last["meta_info"])[:count]


def test_cached_tokens_follow_the_extra_key(server):
    def cached(key):
        reply = generate(server, {"max_new_tokens": 1}, input_ids=[8] * 200, extra_key=key)
        return reply["meta_info"]["cached_tokens"]

    assert [cached("a"), cached("a"), cached("b")] == [0, 192, 0]


def test_a_chats_meta_info_is_that_of_generate(server):
    params = {"temperature": 0.6, "top_p": 0.9} | KEPT_SETS
    fields = {"input_ids": IDS, "logprobs": True, "return_meta_info": True, "request_id": "r"}
    for settings in (params, params | {"custom_params": None}):
        chat = server.post(CHAT, messages=QUESTION, seed=3, max_tokens=9, **settings, **fields)
        reply = generate(server, settings | {"sampling_seed": 3, "max_new_tokens": 9}, rid="r")
        assert chat["choices"][0]["meta_info"] == reply["meta_info"]


@pytest.mark.parametrize(
    ("field", "value", "param"),
    [
        ("input_ids", None, "input_ids"),
        ("input_ids", "text", "input_ids"),
        ("input_ids", [[5], []], "input_ids[1]"),
        ("input_ids", [VOCABULARY], "input_ids"),
        ("input_ids", [5] * CONTEXT, "input_ids"),
        ("sampling_params", [{}, {}], "sampling_params"),
        ("sampling_params", {"max_tokens": 3}, "sampling_params.max_tokens"),
        ("sampling_params", {"max_new_tokens": -1}, "sampling_params.max_new_tokens"),
        (
            "sampling_params",
            {"max_new_tokens": 1, "min_new_tokens": 2},
            "sampling_params.min_new_tokens",
        ),
        ("sampling_params", {"json_schema": "{}"}, "sampling_params.json_schema"),
        ("sampling_params", {"top_p": 2}, "top_p"),
        ("logprob_start_len", len(IDS) + 1, "logprob_start_len"),
        ("logprob_start_len", -2, "logprob_start_len"),
        ("top_logprobs_num", 1025, "top_logprobs_num"),
        ("token_ids_logprob", [-1], "token_ids_logprob"),
        ("token_ids_logprob", [VOCABULARY], "token_ids_logprob"),
        ("rid", 7, "rid"),
        ("lora_path", "adapter", "lora_path"),
        ("return_indexer_topk", True, "return_indexer_topk"),
        ("return_routed_experts", True, "return_routed_experts"),
    ],
    ids=lambda case: str(case)[:24],
)
def test_a_bad_field_is_named(server, field, value, param):
    body = {"input_ids": IDS, "return_logprob": True, field: value}
    error = error_of(server.http.post(SGLANG, json=body))
    assert error["param"] == param
    assert param in error["message"]
