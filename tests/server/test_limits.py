"""Small requests that ask for much, and large ones, are refused in bounded memory."""

import pytest
from dialects import ROUTES, read_choices, request_body
from harness import serve
from server.calls import (
    CHAT,
    COMPLETIONS,
    CONTEXT,
    QUESTION,
    SGLANG,
    VOCABULARY,
    error_of,
    metrics,
    open_choices,
    wait_until,
)
from watching import memory_mib

MOST_SCORES = 20_000
CONTROL_ROUTES = ["/weights/put", "/init_weights_update_group", "/destroy_weights_update_group"]
CONTROL_ROUTES += ["/update_weights_from_tensor", "/init_broadcaster", "/update_weights"]


@pytest.fixture(scope="module")
def frugal():
    with serve("--max-reply-scores", MOST_SCORES, "--threads", 1) as running:
        yield running


def test_every_route_bounds_the_depth_of_its_json(frugal):
    for path in [*ROUTES, *CONTROL_ROUTES]:
        response = frugal.http.post(path, content=b'{"tensors": ' + b"[" * (8 << 20))
        assert (response.status_code, "nested over 128" in response.text) == (400, True), path
    assert memory_mib(frugal.process.pid, "VmHWM") < 200


def test_the_memory_of_a_large_body_goes_back_to_the_system():
    body = b'{"padding": "' + b"a" * (12 << 20) + b'"}'
    with serve("--threads", 1) as server:
        before = memory_mib(server.process.pid, "RssAnon")
        for path in [*ROUTES, "/weights/upload", "/update_weights"] * 3:
            assert server.http.post(path, content=body).status_code == 400
        wait_until(lambda: memory_mib(server.process.pid, "RssAnon") < before + 10)


@pytest.mark.parametrize("part", [b"[],", b'"",', b'{"": 0},'])
def test_a_body_of_tiny_parts_is_bounded(server, part):
    body = b'{"prompt": [' + part * (1 << 22) + b"0]}"
    assert "lists and objects" in error_of(server.http.post(COMPLETIONS, content=body))["message"]


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        (CHAT, {"messages": QUESTION * 65_537}, "at most 65536"),
        (CHAT, {"messages": [{"role": "user", "content": [0] * 65_537}]}, "at most 65536"),
        (CHAT, {"messages": QUESTION * 65_536}, "context length"),
        (CHAT, {"messages": QUESTION, "request_id": "x" * 1025}, "at most 1024"),
        (CHAT, {"messages": QUESTION, "logit_bias": dict.fromkeys(range(385), 1)}, "at most 384"),
        (SGLANG, {"input_ids": [[5]] * 8193}, "at most 8192"),
        (SGLANG, {"text": "a", "return_logprob": True, "token_ids_logprob": [5] * 4097}, "4096"),
        ("/v1/abort_requests", {"req_ids": ["a"] * 65_537}, "at most 65536"),
        ("/weights/put", {"buffers": [0] * 65_537}, "at most 65536"),
        ("/weights/put", {"buffers": [], "tensors": [0] * 262_145}, "at most 262144"),
    ],
    ids=lambda case: case if isinstance(case, str) else next(reversed(case)),
)
def test_a_list_past_its_limit_is_refused_by_that_number(server, path, fields, words):
    response = server.http.post(path, json=fields)
    assert (response.status_code, words in response.text) == (400, True), response.text


@pytest.mark.parametrize("route", ROUTES)
def test_a_reply_cannot_multiply_a_prompts_scores_without_bound(server, route):
    prompt, settings = [5] * (CONTEXT - 1), {"n": 1024, "max_tokens": 1, "top": VOCABULARY}
    if route == SGLANG:
        body = request_body(route, prompt, **settings) | {"logprob_start_len": 0}
    else:
        body = request_body(route, prompt, prompt_logprobs=VOCABULARY, **settings)
    steps = metrics(server)["waybill:steps_total"]
    assert "--max-reply-scores" in error_of(server.http.post(route, json=body))["message"]
    assert metrics(server)["waybill:steps_total"] == steps


@pytest.mark.parametrize("repeated", ["echo", "return_token_ids"])
def test_a_reply_cannot_multiply_a_prompt_without_bound(frugal, repeated):
    body = {"prompt": [5] * 200, "n": 1024, "max_tokens": 0, repeated: True}
    assert "--max-reply-scores" in error_of(frugal.http.post(COMPLETIONS, json=body))["message"]


@pytest.mark.parametrize("route", ROUTES)
def test_an_output_that_amasses_too_many_scores_is_ended_early(frugal, route):
    def ask(**fields):
        return frugal.http.post(route, json=request_body(route, [5], top=99, **fields))

    (choice,) = read_choices(route, ask(max_tokens=MOST_SCORES // 100 - 1, ignore_eos=True).content)
    assert choice.finish == "length"
    assert "--max-reply-scores" in ask(max_tokens=300, ignore_eos=True, stream=True).text

    drawn = "fastdeploy:generation_tokens_total"
    before = metrics(frugal)[drawn]
    refusal = error_of(ask(max_tokens=2000, ignore_eos=True, n=4))
    assert "--max-reply-scores" in refusal["message"]
    wait_until(lambda: open_choices(frugal) == 0)
    assert metrics(frugal)[drawn] - before < 4 * 2000
