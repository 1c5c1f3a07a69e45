"""Traces in replies. A reference is stored by a server that runs one sequence, with no cache."""

import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from harness.locations import EMBEDDED_MODEL, program
from harness.server import serve
from harness.traces import read_trace, replay_flags
from numpy.testing import assert_array_equal
from server.calls import (
    CHAT,
    COMPLETIONS,
    SGLANG,
    VLLM,
    complete,
    error_of,
    metrics,
    open_choices,
    pieces_of,
    stream,
    wait_until,
)
from server.trace_forms import FLAGS, SUMS, WAYS, Way

CONTEXT = 256
# Two contexts' worth of pages, so that they are evicted and sequences are pre-empted.
CRAMPED = ["--max-model-len", CONTEXT, "--max-total-tokens", 512, "--max-num-batched-tokens", 48]
SAMPLED = {"seed": 1, "temperature": 2, "max_tokens": 10, "ignore_eos": True}
PREEMPTIONS = 'vllm:num_preemptions_total{engine="0",model_name="sums"}'


def tokens(count, seed=0):
    return random.Random(seed).choices(range(3, 350), k=count)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """The trace of some tokens."""
    store = tmp_path_factory.mktemp("references")
    flags = ["--no-enable-prefix-caching", "--max-num-seqs", 1, "--threads", 1]
    with serve(*replay_flags(store), *flags) as server:

        def trace_of(ids):
            complete(server, prompt=ids, max_tokens=0, user="reference")
            return read_trace(store, "reference")

        yield trace_of


@pytest.fixture(scope="module")
def servers():
    with ExitStack() as stack:
        yield {
            form: stack.enter_context(serve(*flags, *CRAMPED, "--threads", 1))
            for form, flags in FLAGS.items()
        }


@pytest.fixture(params=WAYS, ids=lambda way: "-".join(way))
def way(request, servers):
    form, path = request.param
    return Way(servers[form], form, path, SUMS)


def test_every_ending_gives_a_row_for_each_token_but_the_last(way, reference):
    answer = complete(way.server, temperature=0)
    question, lengths = answer["prompt_token_ids"], []
    for prompt, ending in [
        (question, {"max_tokens": 99}),
        (question, {"stop_token_ids": [answer["token_ids"][2]]}),
        (question, {"stop": "e su"}),
        (question, {"max_tokens": 1}),
        (question, {"max_tokens": 0}),
        (tokens(CONTEXT - 4), {"ignore_eos": True}),
    ]:
        ((output, trace),) = way.roll_out(prompt, temperature=0, **ending)
        assert_array_equal(trace, reference(prompt + output))
        lengths.append(len(output))
    assert lengths == [len(answer["token_ids"]), 3, 2, 1, 0, 4]


def test_each_choice_has_its_own_trace(way, reference):
    prompt = tokens(70)
    choices = way.roll_out(prompt, n=3, **SAMPLED)
    assert len({tuple(output) for output, _ in choices}) == 3
    for output, trace in choices:
        assert_array_equal(trace, reference(prompt + output))


def test_three_turns_join_to_the_whole_trace(way, reference):
    history, rows = [], []
    for turn in range(3):
        history += tokens(50, seed=turn)
        ((output, trace),) = way.roll_out(history, start=len(rows), **SAMPLED)
        history += output
        rows += trace.tolist()
    assert_array_equal(rows, reference(history))


def test_the_start_may_be_anywhere_in_the_prompt_or_at_its_end(way):
    for max_tokens in (0, 1):
        ((_, trace),) = way.roll_out(tokens(9), start=9, max_tokens=max_tokens)
        assert len(trace) == 0
    for start, words in ((10, "is higher than the number of input tokens"), (-1, "at least 0")):
        error = error_of(way.server.http.post(way.path, json=way.body(tokens(9), start=start)))
        assert error["param"].endswith(way.start_field)
        assert words in error["message"]


def test_cached_and_evicted_pages_keep_their_routes(way, reference):
    def cached(prompt):
        before = metrics(way.server)["fastdeploy:prefix_cache_token_num"]
        ((output, trace),) = way.roll_out(prompt, salt=way.path, **SAMPLED)
        assert_array_equal(trace, reference(prompt + output))
        return metrics(way.server)["fastdeploy:prefix_cache_token_num"] - before

    prompt = tokens(200)
    assert [cached(prompt), cached(prompt), cached(prompt[:100] + tokens(50, 1))] == [0, 192, 64]
    for seed in range(2, 5):
        cached(tokens(200, seed))
    assert cached(prompt) == 0


def test_a_crowd_that_is_pre_empted_gets_its_references(servers, reference):
    server = servers["sglang"]
    way = Way(server, "sglang", SGLANG, SUMS)
    prompts = [tokens(20 + 9 * i, seed=i) for i in range(8)]
    settings = SAMPLED | {"max_tokens": 130, "n": 2}
    before = metrics(server)[PREEMPTIONS]
    with ThreadPoolExecutor(3) as pool:
        unasked = way.body(tokens(33), **settings) | {"return_routed_experts": False}
        others = [pool.submit(server.post, SGLANG, **unasked) for _ in range(3)]
        choices = way.roll_out(prompts, **settings)
    assert metrics(server)[PREEMPTIONS] > before
    assert all(trace is None for other in others for _, trace in way.read(other.result()))
    assert len(choices) == 16
    for index, (output, trace) in enumerate(choices):
        assert_array_equal(trace, reference(prompts[index // 2] + output))


@pytest.mark.parametrize(("form", "path"), [("sglang", SGLANG), ("prime-rl", VLLM), ("vllm", VLLM)])
def test_a_token_stream_has_its_trace_in_its_last_event(servers, form, path):
    body = Way(servers[form], form, path, SUMS).body(tokens(9), start=4, **SAMPLED)

    def holder(event):
        return event["meta_info"] if path == SGLANG else event["choices"][0]

    *earlier, last = map(holder, stream(servers[form], path, **body))
    assert not any("routed_experts" in event for event in earlier)
    assert last["routed_experts"] == holder(servers[form].post(path, **body))["routed_experts"]
    if form != "vllm":
        echoed = last.get("routed_experts_start_len") or last["routed_experts"]["start"]
        assert echoed == 4


def test_sglangs_chat_stream_has_its_trace_between_the_finish_and_the_usage(servers):
    server = servers["sglang"]
    body = Way(server, "sglang", CHAT, SUMS).body(tokens(9), n=2, **SAMPLED)
    whole = server.post(CHAT, **body, return_meta_info=True)
    *events, trace, usage = stream(server, CHAT, **body, stream_options={"include_usage": True})
    assert (trace["choices"], trace["sglext"]) == ([], whole["sglext"])
    assert "usage" in usage
    for choice in whole["choices"]:
        assert pieces_of(events, choice["index"])[-1]["routed_experts"] == choice["routed_experts"]
        assert choice["meta_info"]["routed_experts"] == choice["routed_experts"]


@pytest.mark.parametrize(
    ("form", "path", "streamed"),
    [
        ("sglang", COMPLETIONS, False),
        ("vllm", COMPLETIONS, True),
        ("prime-rl", CHAT, False),
        ("response", CHAT, True),
    ],
)
def test_where_a_server_sends_no_trace_unasked_it_can_be_asked(servers, form, path, streamed):
    body = {"input_ids": tokens(9), "max_tokens": 2, "stream": streamed}
    post = servers[form].http.post
    assert "routed_experts" not in post(path, json=body).text
    assert '"routed_experts":' in post(path, json=body | {"return_routed_experts": True}).text


@pytest.mark.parametrize("flags", FLAGS)
def test_each_token_route_keeps_its_own_form(servers, reference, flags):
    for form, path in (("sglang", SGLANG), ("prime-rl" if flags == "prime-rl" else "vllm", VLLM)):
        ((output, trace),) = Way(servers[flags], form, path, SUMS).roll_out(tokens(9), **SAMPLED)
        assert_array_equal(trace, reference(tokens(9) + output))


def test_prime_rls_client_can_cut_the_data_out(servers):
    body = {"token_ids": tokens(9), "sampling_params": SAMPLED}
    assert b'"routed_experts":{"data":"' in servers["prime-rl"].http.post(VLLM, json=body).content


def test_a_reply_cannot_multiply_a_prompts_trace_without_bound(servers):
    body = {"prompt": [tokens(250)] * 9, "n": 1024}
    assert "lower n" in error_of(servers["vllm"].http.post(COMPLETIONS, json=body))["message"]


def test_an_abort_is_a_200_with_a_trace_only_if_the_prompt_has_run(reference):
    flags = [*FLAGS["prime-rl"], "--max-num-batched-tokens", 2, "--threads", 1]
    with serve(*flags) as server, ThreadPoolExecutor() as pool:
        sglang, vllm = Way(server, "sglang", SGLANG, SUMS), Way(server, "prime-rl", VLLM, SUMS)
        # The first decodes while the others' prompts are run, a token at a time.
        prompts = [tokens(2)] + [tokens(1000, seed) for seed in range(100)]
        body = sglang.body(prompts, max_tokens=2000, ignore_eos=True) | {"return_logprob": True}
        batch = pool.submit(server.post, SGLANG, **body, logprob_start_len=0)
        wait_until(lambda: metrics(server)["fastdeploy:generation_tokens_total"] > 2)
        before = open_choices(server)
        queued = pool.submit(server.post, VLLM, **vllm.body(tokens(5), n=200))
        wait_until(lambda: open_choices(server) > before)
        assert server.stop() == 0

    for prompt, (output, trace) in zip(prompts, sglang.read(batch.result()), strict=True):
        if output:
            assert_array_equal(trace, reference(prompt + output))
        else:
            assert trace is None
    meta = batch.result()[-1]["meta_info"]
    assert meta["finish_reason"] == {"type": "abort", "message": "Abort before prefill"}
    assert (meta["prompt_tokens"], meta["output_token_logprobs"]) == (1000, [])
    assert "routed_experts" not in meta
    choice = queued.result()["choices"][0]
    assert (choice["finish_reason"], choice["routed_experts"]) == ("abort", None)


def refusal(*args):
    command = [program(), "serve", *args, "--port", "0"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode > 0
    return result.stderr


@pytest.mark.parametrize("form", ["sglang", "response"])
def test_a_dense_model_is_refused_before_its_weights_are_looked_for(tmp_path, form):
    config = (EMBEDDED_MODEL / "config.json").read_text().replace("ernie4_5_moe", "llama")
    (tmp_path / "config.json").write_text(config)
    message = refusal(tmp_path, *FLAGS[form])
    assert "dense" in message
    assert FLAGS[form][0] in message


def test_two_forms_for_one_field_are_refused():
    assert "leave one out" in refusal(*FLAGS["vllm"], *FLAGS["response"])
