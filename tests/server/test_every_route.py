"""Faults that users of other servers have met, each tried on every route for rollouts."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from dialects import ROUTES, read_choices, request_body
from harness import EMBEDDED_MODEL, serve
from safetensors.torch import load_file, save_file
from server.calls import (
    CHAT,
    COMPLETIONS,
    EOS,
    SGLANG,
    VLLM,
    VOCABULARY,
    connect,
    distribution,
    error_of,
    log_softmax,
    metrics,
    open_choices,
    parse_events,
    pieces_of,
    raw_post,
    wait_until,
)

TEXT_ROUTES = [CHAT, COMPLETIONS, SGLANG]
NOISE = {"temperature": 50, "ignore_eos": True}  # Mostly lone bytes.
POOL = 512
USAGE = "fastdeploy:gpu_cache_usage_perc"
ACCEPTED = "fastdeploy:spec_decode_num_accepted_tokens_total"
DRAFTS = json.dumps({"method": "mtp", "num_speculative_tokens": 3, "adaptive": False})
CRAMPED = ["--speculative-config", DRAFTS, "--threads", 1]
CRAMPED += ["--max-total-tokens", POOL, "--max-num-batched-tokens", 16]
POISON = VOCABULARY - 1


@pytest.fixture(params=ROUTES)
def route(request):
    return request.param


@pytest.fixture(scope="module")
def question(tokenizer):
    return tokenizer.encode("<s>User: What is 27 + 45?\nAssistant: ", add_special_tokens=False)


@pytest.fixture(scope="module")
def cramped_server():
    with serve(*CRAMPED) as running:
        yield running
    assert running.process.returncode == 0, running.log


@pytest.fixture
def cramped(cramped_server):
    """It drafts, chunks every prompt, and has a pool of a few pages. `server` is its reference."""
    yield cramped_server
    wait_until(lambda: open_choices(cramped_server) == 0)
    assert metrics(cramped_server)[USAGE] == 0


def roll_out(server, route, prompt, **fields):
    response = server.http.post(route, json=request_body(route, prompt, **fields))
    assert response.status_code == 200, response.text
    return read_choices(route, response.content)


def one(server, route, prompt, **fields):
    (choice,) = roll_out(server, route, prompt, **{"max_tokens": 24} | fields)
    return choice


def tokens(count, theme=0):
    return [3 + (theme * 31 + i * i) % 340 for i in range(count)]


def test_cold_sampling_does_not_overflow(server, route, question):
    greedy = one(server, route, question, temperature=0).tokens
    for cold in {"temperature": 1e-30}, {"temperature": 2e-6}, {"temperature": 5, "top_p": 1e-9}:
        choice = one(server, route, question, **cold)
        assert choice.tokens == greedy
        assert np.isfinite(choice.logprobs).all()


@pytest.mark.parametrize("stream", [False, True])
def test_the_shortest_replies_have_one_token_and_none(cramped, route, question, stream):
    for count in 1, 0:
        choice = one(cramped, route, question, max_tokens=count, min_tokens=count, stream=stream)
        assert (len(choice.tokens), choice.finish) == (count, "length")


def test_live_requests_with_one_id_are_not_mixed_and_are_aborted_together(server, question):
    def ask(seed, **fields):
        return one(
            server, ROUTES[seed % 4], question, seed=seed, stream=seed > 3, **NOISE, **fields
        )

    def together(*calls):
        server.post("/pause_generation")
        replies = [pool.submit(ask, seed, name="same") for seed in range(8)]
        wait_until(lambda: open_choices(server) == 8)
        for path, body in calls:
            server.post(path, **body)
            wait_until(lambda: open_choices(server) == 0)
        server.post("/continue_generation")
        return [reply.result() for reply in replies]

    with ThreadPoolExecutor(8) as pool:
        assert together() == [ask(seed) for seed in range(8)]
        assert {c.finish for c in together(("/abort_request", {"rid": "same"}))} == {"abort"}


@pytest.mark.parametrize("route", TEXT_ROUTES)
def test_a_long_run_of_one_character_is_only_too_long(server, route):
    for text in (unit * size for unit in "7 \n" for size in (20_000, 200_000)):
        response = server.http.post(route, json=request_body(route, text))
        assert "context length" in error_of(response)["message"]


@pytest.mark.parametrize("route", TEXT_ROUTES)
def test_output_that_ends_inside_a_character_is_valid_json(server, route, question, tokenizer):
    lead = tokenizer.convert_tokens_to_ids("<0xE2>")
    for stream in False, True:
        choice = one(server, route, question, max_tokens=1, logit_bias={lead: 100}, stream=stream)
        assert (choice.tokens, choice.text) == ([lead], "\ufffd")


def test_an_error_that_quotes_bad_bytes_is_valid_json(server, route):
    for body in b'{"\xff": 1}', b'{"stop": "\xff"}', json.dumps({"model": ["é" * 99]}).encode():
        error_of(server.http.post(route, content=body))


def test_an_id_that_the_tokenizer_lacks_is_drawn_and_taken_back(server, route, question):
    choice = one(server, route, question, logit_bias={VOCABULARY - 1: 100}, max_tokens=3, top=2)
    assert (choice.tokens, choice.text) == ([VOCABULARY - 1] * 3, "")
    assert one(server, route, question + choice.tokens).finish


def test_a_stream_with_drafts_stops_where_a_plain_reply_does(server, cramped, route, question):
    before = metrics(cramped)[ACCEPTED]
    # Across tokens, inside one, half matched at the end, and in a draft that the limit cuts.
    endings = [{"stop": [stop]} for stop in ("m of 2", "u", ".!", " and")]
    endings += [{"stop": [" and"], "max_tokens": count} for count in range(5, 9)]
    finishes = set()
    for ending in endings:
        plain = one(server, route, question, temperature=0, top=2, **ending)
        assert one(cramped, route, question, temperature=0, top=2, stream=True, **ending) == plain
        assert ending["stop"][0] not in plain.text
        finishes.add(plain.finish)
    assert finishes == {"stop", "length"}
    assert metrics(cramped)[ACCEPTED] > before


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """It drafts, and its tokenizer spells an answer as a call, with the answer as the argument."""
    model = shutil.copytree(EMBEDDED_MODEL, tmp_path_factory.mktemp("caller") / "model")
    file = json.loads((model / "tokenizer.json").read_text())
    opening = '<tool_call>{"name": "say", "arguments": {"text": "The'
    file["decoder"]["decoders"][:0] = [
        {"type": "Replace", "pattern": {"String": token}, "content": spelling}
        for token, spelling in (("The", opening), (".", '."}}</tool_call>'))
    ]
    (model / "tokenizer.json").write_text(json.dumps(file))
    with serve(model, *CRAMPED, "--tool-call-parser", "hermes") as running:
        yield running


def test_a_streamed_tool_call_with_drafts_has_each_tokens_id_and_top_list_once(
    server, caller, route, question
):
    settings = {"temperature": 0, "top": 3, "max_tokens": 24}
    plain = one(server, route, question, **settings)
    before = metrics(caller)[ACCEPTED]
    reply = caller.http.post(route, json=request_body(route, question, stream=True, **settings))
    assert metrics(caller)[ACCEPTED] - before > len(plain.tokens) / 3
    (streamed,) = read_choices(route, reply.content)
    assert (streamed.tokens, streamed.logprobs) == (plain.tokens, plain.logprobs)
    assert streamed.tops == plain.tops and len(plain.tops) == len(plain.tokens)
    if route == CHAT:
        deltas = [piece["delta"] for piece in pieces_of(parse_events(reply.text), 0)]
        (call,) = (call["function"] for delta in deltas for call in delta.get("tool_calls", []))
        assert (call["name"], json.loads(call["arguments"])) == ("say", {"text": plain.text})
        assert (streamed.text, streamed.finish) == ("", "tool_calls")


def test_min_tokens_outlasts_a_stop_string(cramped, route, question):
    choice = one(cramped, route, question, temperature=0, stop=" sum", min_tokens=20)
    assert len(choice.tokens) >= 20
    assert EOS not in choice.tokens[:19]


def test_only_sglang_scales_logprobs_by_the_temperature(server, route, question):
    raw = distribution(server, prompt=question[:4])
    expected = log_softmax(raw / 0.6) if route == SGLANG else raw
    choice = one(server, route, question[:4], temperature=0.6, top_k=5, max_tokens=1, top=3)
    assert choice.logprobs == pytest.approx(expected[choice.tokens], abs=1e-4)
    assert choice.tops[0] == pytest.approx({t: expected[t] for t in choice.tops[0]}, abs=1e-4)


def test_tokens_that_cannot_be_drawn_get_a_number(question):
    with serve("--logprobs-mode", "processed_logprobs", "--threads", 1) as server:
        for route in ROUTES:
            kept_sets = {"custom_params": {"return_top_p_token_ids": True}}
            settings = {"top_k": 1, "top": 5} | (kept_sets if route == SGLANG else {})
            for tops in one(server, route, question, **settings).tops:
                assert sorted(tops.values()) == [-9999] * 4 + [0]


def prompt_scores(server, route, prompt, max_tokens):
    asks = {"max_tokens": max_tokens, "ignore_eos": True}
    if route == SGLANG:
        reply = server.post(route, **request_body(route, prompt, **asks), logprob_start_len=0)
        return [triple[0] for triple in reply["meta_info"]["input_token_logprobs"]]
    reply = server.post(route, **request_body(route, prompt, prompt_logprobs=0, **asks))
    entries = (reply["choices"][0] if route == COMPLETIONS else reply)["prompt_logprobs"]
    return [entry and next(iter(entry.values()))["logprob"] for entry in entries]


def test_prompt_scores_outlast_hits_chunks_and_pre_emption(server, cramped, route):
    prompts = [tokens(192, theme) for theme in (1, 2)]
    expected = [prompt_scores(server, COMPLETIONS, prompt, 1) for prompt in prompts]
    assert [len(scores) for scores in expected] == [192, 192]
    preemptions = next(name for name in metrics(cramped) if "preemptions" in name)
    for _ in range(2):
        before = metrics(cramped)[preemptions]
        cramped.post("/pause_generation")
        with ThreadPoolExecutor(2) as pool:
            replies = [pool.submit(prompt_scores, cramped, route, each, 90) for each in prompts]
            wait_until(lambda: open_choices(cramped) == 2)
            cramped.post("/continue_generation")
        assert [reply.result() for reply in replies] == expected
        assert metrics(cramped)[preemptions] > before


def test_what_outgrows_the_pool_is_refused_or_ended_and_the_queue_goes_on(cramped, route, question):
    response = cramped.http.post(route, json=request_body(route, tokens(POOL)))
    assert "context length" in error_of(response)["message"]
    with ThreadPoolExecutor(2) as pool:
        endless = {"max_tokens": 10**6, "ignore_eos": True}
        long = pool.submit(one, cramped, route, tokens(POOL - 70), **endless)
        wait_until(lambda: open_choices(cramped) or long.done())
        assert one(cramped, route, question, temperature=0).finish == "stop"
    assert (len(long.result().tokens), long.result().finish) == (70, "length")


def test_drafts_do_not_cross_the_end_of_the_context(server, cramped, route):
    for room in range(1, 6):
        prompt, settings = tokens(POOL - room), {"seed": room, "ignore_eos": True}
        (choice,) = roll_out(cramped, route, prompt, **settings)
        assert choice == one(server, route, prompt, max_tokens=room, **settings)


@pytest.fixture(scope="module")
def poisonable(tmp_path_factory):
    """Every weight is finite, but the first norm overflows on the one channel that POISON has."""
    model = shutil.copytree(EMBEDDED_MODEL, tmp_path_factory.mktemp("poisonable") / "model")
    tensors = load_file(model / "model.safetensors")
    embedding = tensors["model.embed_tokens.weight"]
    embedding[:, 0] = embedding[POISON] = 0
    embedding[POISON, 0] = 1
    tensors["model.layers.0.input_layernorm.weight"][0] = 3e38
    save_file(tensors, model / "model.safetensors")
    with serve(model, *CRAMPED) as running, serve(model, "--threads", 1) as reference:
        yield running, reference


@pytest.mark.parametrize("stream", [False, True])
def test_a_nan_fails_its_request_alone_and_its_pages_harm_no_other(poisonable, route, stream):
    server, reference = poisonable

    def fail(prompt):
        body = request_body(route, prompt, n=2, stream=stream)
        assert "not finite" in error_of(server.http.post(route, json=body), 500)["message"]

    def ask(server, size):
        return one(server, route, tokens(size), seed=size, top=2, logit_bias={POISON: -100})

    fail([POISON] * (POOL - 1))  # Leaves NaN in every page.
    server.post("/pause_generation")
    with ThreadPoolExecutor(3) as pool:
        neighbours = pool.map(ask, [server] * 2, [3, 40])
        doomed = pool.submit(fail, [POISON] * 70)
        wait_until(lambda: open_choices(server) == 4)
        server.post("/continue_generation")
        assert list(neighbours) == [ask(reference, 3), ask(reference, 40)]
        doomed.result()

    fail([*tokens(130), POISON])
    cached = metrics(server)["fastdeploy:prefix_cache_token_num"]
    assert ask(server, 130) == ask(reference, 130)
    assert metrics(server)["fastdeploy:prefix_cache_token_num"] == cached
    assert metrics(server)[USAGE] == 0


def freeze_in_prefill(server, client, message):
    """False if the prompt had already run."""
    before = metrics(server)
    client.sendall(message)
    while metrics(server)["waybill:steps_total"] == before["waybill:steps_total"]:
        pass
    server.post("/pause?mode=keep")
    drawn = "fastdeploy:generation_tokens_total"
    return metrics(server)[drawn] == before[drawn]


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_frees_every_choice_without_another_step(cramped, route, stream):
    def endless(size, theme):
        settings = {"n": 1024, "max_tokens": POOL, "ignore_eos": True, "stream": stream}
        return raw_post(route, request_body(route, tokens(size, theme), **settings))

    def hang_up(client, left):
        client.close()
        wait_until(lambda: open_choices(cramped) == left)

    cramped.post("/flush_cache")
    met = set()
    for theme in range(100):
        with connect(cramped) as running, connect(cramped) as queued:
            size = 1 if met == {"prefill"} else POOL - 64
            met.add(
                "prefill" if freeze_in_prefill(cramped, running, endless(size, theme)) else "decode"
            )
            held = open_choices(cramped)
            queued.sendall(endless(size, theme))
            wait_until(lambda held=held: open_choices(cramped) == held + 1024)
            assert metrics(cramped)[USAGE] > 0
            hang_up(queued, held)
            hang_up(running, 0)
        assert metrics(cramped)[USAGE] == 0
        cramped.post("/resume")
        if len(met) == 2:
            return
    pytest.fail(f"the request was only ever in {met}")


def test_a_large_body_is_served_whole_or_in_chunks(server, route, question):
    settings = {"max_tokens": 2, "temperature": 0}
    body = json.dumps(request_body(route, question, **settings)).encode() + b" " * (4 << 20)
    chunks = (body[i : i + 50_001] for i in range(0, len(body), 50_001))
    for content in (body, chunks):
        reply = server.http.post(route, content=content).content
        assert read_choices(route, reply) == [one(server, route, question, **settings)]


def test_samples_are_distinct_and_only_seeded_ones_repeat(server, cramped, route, question):
    def group(server, **fields):
        choices = roll_out(server, route, question, max_tokens=8, **NOISE, **fields)
        return [tuple(choice.tokens) for choice in choices]

    assert len({group(each)[0] for each in (server, cramped) for _ in range(8)}) == 16
    seeded = group(server, n=8, seed=2**64 - 1)
    assert len(set(seeded)) == 8
    assert group(cramped, n=8, seed=2**64 - 1) == seeded


def test_neighbours_that_ask_for_other_logprobs_change_nothing(server):
    def ask(seed):
        settings = {"seed": seed, "top": seed % 3 * 5, "temperature": 0.5 + seed % 5}
        return one(server, ROUTES[seed % 4], tokens(1 + seed), max_tokens=1 + seed // 4, **settings)

    server.post("/pause_generation")
    with ThreadPoolExecutor(65) as pool:
        crowd = pool.map(ask, range(65))
        wait_until(lambda: open_choices(server) == 65)
        server.post("/continue_generation")
        assert list(crowd) == [ask(seed) for seed in range(65)]


@pytest.fixture(scope="module")
def opinionated(tmp_path_factory):
    """Its tokenizer adds a BOS, as its template does, and its checkpoint sets a penalty."""
    from tokenizers import Tokenizer, processors

    model = shutil.copytree(EMBEDDED_MODEL, tmp_path_factory.mktemp("opinionated") / "model")
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(model / "tokenizer.json"))
    (model / "generation_config.json").write_text('{"do_sample": true, "repetition_penalty": 1.5}')
    with serve(model, "--threads", 1) as running:
        yield running


@pytest.mark.parametrize("route", TEXT_ROUTES)
def test_text_gets_one_bos(opinionated, route, question):
    text = "What is 27 + 45?" if route == CHAT else "User: What is 27 + 45?\nAssistant: "
    assert question.count(1) == 1
    assert one(opinionated, route, text, seed=1) == one(opinionated, route, question, seed=1)


def test_a_checkpoints_default_is_logged_and_a_request_overrules_it(
    server, opinionated, route, question
):
    def ask(server, **fields):
        settings = {"temperature": 0, "max_tokens": 60, "ignore_eos": True}
        return one(server, route, question, **settings, **fields)

    plain, penalised = ask(server), ask(server, repetition_penalty=1.5)
    assert plain != penalised
    assert ask(opinionated) == (plain if route in (SGLANG, VLLM) else penalised)
    assert ask(opinionated, repetition_penalty=1) == plain
    wait_until(lambda: "ready" in opinionated.log)
    assert opinionated.log.count("repetition_penalty 1.5") == 1
