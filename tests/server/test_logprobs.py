import numpy as np
import pytest
from harness.server import serve
from server.calls import (
    CHAT,
    COMPLETIONS,
    QUESTION,
    VOCABULARY,
    complete,
    distribution,
    log_softmax,
    pieces_of,
    stream,
)


@pytest.fixture(scope="module")
def processed_server():
    with serve("--logprobs-mode", "processed_logprobs", "--threads", 1) as running:
        yield running


def test_raw_logprobs_ignore_the_sampling_fields(server):
    raw = distribution(server)
    assert np.exp(raw).sum() == pytest.approx(1, abs=1e-4)
    assert (distribution(server, temperature=0.6, top_k=3, logit_bias={5: 4}) == raw).all()


def test_scaled_logprobs_follow_the_temperature(server, processed_server):
    expected = pytest.approx(log_softmax(distribution(server) / 0.6), abs=1e-4)
    assert distribution(server, temperature=0.6, top_k=3, temp_scaled_logprobs=True) == expected
    assert distribution(processed_server, temperature=0.6) == expected


def test_processed_logprobs_are_normalised_over_what_is_kept(server, processed_server):
    raw = distribution(server)
    kept = np.argsort(-raw)[:3]
    expected = np.full(VOCABULARY, -9999.0)
    expected[kept] = log_softmax(raw[kept])
    expected = pytest.approx(expected, abs=1e-4)
    assert distribution(processed_server, top_k=3) == expected
    assert distribution(server, top_k=3, top_p_normalized_logprobs=True) == expected


def test_zero_logprobs_gives_the_sampled_token_alone(server):
    choice = complete(server, logprobs=0, return_tokens_as_token_ids=True)
    names = [f"token_id:{token}" for token in choice["token_ids"]]
    logprobs = choice["logprobs"]
    assert logprobs["tokens"] == names
    pairs = zip(names, logprobs["token_logprobs"], strict=True)
    assert logprobs["top_logprobs"] == [{name: value} for name, value in pairs]


def test_scoring_an_output_gives_its_logprobs_even_from_the_cache(server):
    sampled = complete(server, seed=4, temperature=3, max_tokens=200, ignore_eos=True, logprobs=0)
    tokens = sampled["prompt_token_ids"] + sampled["token_ids"]
    for _ in range(2):
        scored = complete(server, prompt=tokens, max_tokens=0, echo=True, logprobs=0)
        values = scored["logprobs"]["token_logprobs"]
        assert (len(values), values[0]) == (len(tokens), None)
        assert values[-200:] == sampled["logprobs"]["token_logprobs"]


def test_offsets_point_into_the_echoed_text(server):
    request = {"prompt": "The sum of", "echo": True, "logprobs": 1, "temperature": 0}
    choice = complete(server, **request, skip_special_tokens=False, no_stop_trim=True)
    tokens, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    assert [
        choice["text"][a:b] for a, b in zip(offsets, [*offsets[1:], None], strict=True)
    ] == tokens


def test_prompt_logprobs_put_the_prompts_own_token_first(server):
    request = {"prompt_logprobs": 2, "max_tokens": 1, "return_token_ids": True, "n": 2}
    reply = server.post(CHAT, messages=QUESTION, **request)
    prompt = reply["prompt_token_ids"]
    first, *rest = reply["prompt_logprobs"]
    assert first is None
    assert [int(next(iter(entry))) for entry in rest] == prompt[1:]
    for entry in rest:
        by_value = sorted(entry.values(), key=lambda item: -item["logprob"])
        assert [item["rank"] for item in by_value[:2]] == [1, 2]

    events = stream(server, COMPLETIONS, prompt=prompt, **request)
    for index in range(2):
        assert pieces_of(events, index)[0]["prompt_logprobs"] == reply["prompt_logprobs"]
