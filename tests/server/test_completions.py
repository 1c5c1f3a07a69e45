import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from server.calls import (
    COMPLETIONS,
    CONTEXT,
    EOS,
    PROMPT,
    complete,
    pieces_of,
    stream,
)

NOISE = {"temperature": 50, "ignore_eos": True}  # Mostly lone bytes.


def test_a_batch_equals_its_prompts_alone(server, tokenizer):
    texts = [PROMPT, "Add 3", "We get"]
    ids = [tokenizer.encode(text) for text in texts]
    request = {"model": "sums", "n": 2, "seed": 9, "max_tokens": 8}
    create = server.openai.completions.create
    alone = [choice.text for text in texts for choice in create(prompt=text, **request).choices]
    for batch in (texts, ids):
        reply = create(prompt=batch, **request)
        type(reply).model_validate(reply.to_dict(), strict=True)
        assert [(c.index, c.text) for c in reply.choices] == list(enumerate(alone))
        assert reply.usage.prompt_tokens == sum(map(len, ids))


def test_the_shortest_replies(server):
    assert len(complete(server, max_tokens=1, min_tokens=1)["token_ids"]) == 1
    echoed = complete(server, max_tokens=0, echo=True)
    assert (echoed["text"], echoed["token_ids"], echoed["finish_reason"]) == (PROMPT, [], "length")


@pytest.mark.parametrize("max_tokens", [None, 10**12])
def test_the_context_ends_a_reply(server, max_tokens):
    choice = complete(server, prompt=[5] * (CONTEXT - 3), max_tokens=max_tokens, ignore_eos=True)
    assert (len(choice["token_ids"]), choice["finish_reason"]) == (3, "length")


@pytest.mark.parametrize(
    "fields", [{"temperature": 1e-30}, {"top_p": 1e-9}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}]
)
def test_cold_sampling_is_greedy(server, fields):
    cold = complete(server, **{"temperature": 5} | fields)
    assert cold["token_ids"] == complete(server, temperature=0)["token_ids"]


@pytest.mark.parametrize("top_k", [-1, 0, 1e8, 10**15])
def test_top_k_out_of_range_is_off(server, top_k):
    assert complete(server, seed=-1, top_k=top_k, **NOISE) == complete(server, seed=-1, **NOISE)


@pytest.mark.parametrize(
    "penalty", [{"repetition_penalty": 3}, {"presence_penalty": 2}, {"frequency_penalty": 2}]
)
def test_penalties_lessen_repetition(server, penalty):
    request = {"temperature": 0, "ignore_eos": True, "max_tokens": 200}
    plain, penalised = complete(server, **request), complete(server, **request, **penalty)
    assert len(set(penalised["token_ids"])) > len(set(plain["token_ids"]))


@pytest.mark.parametrize("skip", [True, False])
def test_broken_characters_read_as_in_transformers(server, tokenizer, skip):
    request = {"prompt": PROMPT, "n": 32, "seed": 1, "max_tokens": 40, "logprobs": 1, **NOISE}
    request |= {"skip_special_tokens": skip, "return_token_ids": True}
    choices = server.post(COMPLETIONS, **request)["choices"]
    events = stream(server, COMPLETIONS, **request)
    assert any("\ufffd" in choice["text"] for choice in choices)
    for choice in choices:
        assert choice["text"] == tokenizer.decode(choice["token_ids"], skip_special_tokens=skip)
        pieces = pieces_of(events, choice["index"])
        assert "".join(piece["text"] for piece in pieces) == choice["text"]
        for key, values in choice["logprobs"].items():
            assert [value for piece in pieces for value in piece["logprobs"][key]] == values


@pytest.mark.parametrize("keep", [None, "include_stop_str_in_output", "no_stop_trim"])
def test_stop_strings_cut_streams_and_whole_replies_alike(server, keep):
    request = {"prompt": PROMPT, "temperature": 0, "max_tokens": 24}
    text = complete(server, **request)["text"]
    rng = random.Random(0)
    for _ in range(40):
        starts = [rng.randrange(len(text)) for _ in range(2)]
        # With a "!", a string only ever matches in part.
        stops = [text[i : i + rng.randint(1, 9)] + rng.choice(["", "!"]) for i in starts]
        found = [(text.index(s) + len(s), text.index(s)) for s in stops if s in text]
        end, start = min(found, default=(len(text), len(text)))
        expected = text[: end if keep else start]
        fields = request | {"stop": stops} | ({keep: True} if keep else {})
        assert complete(server, **fields)["text"] == expected, stops
        pieces = pieces_of(stream(server, COMPLETIONS, **fields), 0)
        assert "".join(piece["text"] for piece in pieces) == expected, stops


def test_a_stop_token_is_in_the_ids_but_not_in_the_text(server, tokenizer):
    stop = tokenizer.convert_tokens_to_ids("▁of")
    choice = complete(server, temperature=0, stop_token_ids=[stop])
    assert (choice["text"], choice["token_ids"][-1]) == ("The sum", stop)
    kept = complete(server, temperature=0, stop_token_ids=[stop], no_stop_trim=True)
    assert (kept["text"], kept["finish_reason"]) == ("The sum of", "stop")


def test_min_tokens_outlasts_stops(server):
    choice = complete(server, temperature=0, stop=" sum", min_tokens=20)
    assert len(choice["token_ids"]) >= 20
    assert EOS not in choice["token_ids"][:19]
    assert choice["text"].startswith("The sum of")


def test_cached_tokens_follow_the_salt(server):
    def cached(salt):
        reply = server.post(COMPLETIONS, prompt=[7] * 200, max_tokens=1, cache_salt=salt)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached("a"), cached("a"), cached("b")] == [0, 192, 0]


def test_concurrent_streams_with_one_id_do_not_mix(server):
    def ids(seed):
        request = {"prompt": PROMPT, "max_tokens": 24, "return_token_ids": True, **NOISE}
        events = stream(server, COMPLETIONS, seed=seed, request_id="same", **request)
        assert {event["id"] for event in events} == {"same"}
        return [token for piece in pieces_of(events, 0) for token in piece["token_ids"]]

    with ThreadPoolExecutor(48) as pool:
        together = list(pool.map(ids, range(48)))
    assert together == [complete(server, seed=seed, **NOISE)["token_ids"] for seed in range(48)]
