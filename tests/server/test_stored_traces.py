"""How requests reach the trace store. A reply means "stored", so nothing here waits for a file."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness.server import serve
from harness.traces import read_trace, replay_flags
from server.calls import (
    CHAT,
    COMPLETIONS,
    CONTEXT,
    ENDLESS,
    PROMPT,
    QUESTION,
    SGLANG,
    VLLM,
    complete,
    connect,
    error_of,
    metrics,
    open_choices,
    pieces_of,
    raw_post,
    stream,
    wait_until,
)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("traces")


@pytest.fixture(scope="module")
def recorder(store):
    with serve(*replay_flags(store), "--threads", 1) as running:
        yield running


def assert_stored(store, key, choice):
    assert (store / key).is_dir()
    rows = len(choice["prompt_token_ids"]) + len(choice["token_ids"]) - 1
    assert len(read_trace(store, key)) == rows


@pytest.mark.parametrize(
    "ending",
    [
        {},
        {"stop": "of 2"},
        {"max_tokens": 0},
        {"max_tokens": 1},
        {"prompt": [5] * (CONTEXT - 2), "ignore_eos": True},
    ],
    ids=["eos", "stop string", "no token", "one token", "context"],
)
def test_a_trace_has_a_row_for_each_token_but_the_last(recorder, store, ending):
    assert_stored(store, "ending", complete(recorder, temperature=0, user="ending", **ending))


def test_a_streamed_chat_is_stored_by_its_end(recorder, store):
    stream(recorder, CHAT, messages=QUESTION, temperature=0, user="streamed")
    assert (store / "streamed").is_dir()
    complete(recorder, temperature=0, user="whole")
    assert (read_trace(store, "streamed") == read_trace(store, "whole")).all()


def test_each_choice_has_a_key_of_its_own(recorder, store):
    request = {"prompt": [PROMPT, "Add"], "n": 2, "max_tokens": 9, "return_token_ids": True}
    choices = recorder.post(COMPLETIONS, user="group", **request)["choices"]
    for key, choice in zip(["group", "group@1", "group@2", "group@3"], choices, strict=True):
        assert_stored(store, key, choice)


@pytest.mark.parametrize("request_id", [None, "a-b-c-d-e-f-g"])
def test_without_a_user_the_key_is_the_replys_id(recorder, store, request_id):
    reply = recorder.post(CHAT, messages=QUESTION, max_tokens=1, request_id=request_id)
    assert (store / (request_id or reply["id"])).is_dir()


@pytest.mark.parametrize(
    ("names", "keys"),
    [
        ({"rid": ["a", "b"]}, ["a", "a@1", "b", "b@1"]),
        ({"rid": ["twin", "twin"]}, ["twin", "twin@1", "twin@2", "twin@3"]),
        ({"rid": "r"}, ["r_0", "r_0@1", "r_1", "r_1@1"]),
        ({"rid": "r", "user": "u"}, ["u", "u@1", "u@2", "u@3"]),
    ],
)
def test_sglangs_batches_are_stored_under_their_ids(recorder, store, names, keys):
    params = {"n": 2, "max_new_tokens": 1}
    replies = recorder.post(SGLANG, input_ids=[[5, 6], [5, 6, 7]], sampling_params=params, **names)
    assert [len(read_trace(store, key)) for key in keys] == [2, 2, 3, 3]
    assert all("routed_experts" not in reply["meta_info"] for reply in replies)


def test_vllms_token_route_is_stored_under_its_id(recorder, store):
    reply = recorder.post(VLLM, token_ids=[5, 6], sampling_params={"max_tokens": 1})
    assert len(read_trace(store, reply["request_id"])) == 2
    assert reply["choices"][0]["routed_experts"] is None


@pytest.mark.parametrize("field", ["user", "request_id"])
@pytest.mark.parametrize("value", ["../out", "a/b", ".meta", "a@1", "a\0b", "x" * 201])
def test_an_id_that_is_no_plain_name_is_refused(recorder, field, value):
    response = recorder.http.post(COMPLETIONS, json={"prompt": PROMPT, field: value})
    assert error_of(response)["param"] == field


def test_an_abandoned_request_leaves_no_trace(recorder, store):
    with connect(recorder) as client:
        client.sendall(raw_post(COMPLETIONS, ENDLESS | {"user": "abandoned", "stream": True}))
        client.recv(1)
    wait_until(lambda: open_choices(recorder) == 0)
    complete(recorder)
    assert not list(store.glob("abandoned*"))


def test_a_failed_put_fails_its_request_alone(tmp_path):
    store = tmp_path / "traces"
    request = {"prompt": PROMPT, "max_tokens": 20, "user": "lost"}
    with serve(*replay_flags(store, retry_seconds=0), "--threads", 1) as server:
        os.rename(store, tmp_path / "aside")
        store.write_text("A file, where the folder was.")
        assert "not stored" in error_of(server.http.post(COMPLETIONS, json=request), 500)["message"]
        *pieces, last = stream(server, COMPLETIONS, **request)
        assert "not stored" in last["error"]["message"]
        assert {piece["choices"][0]["finish_reason"] for piece in pieces} == {None}
        assert metrics(server)["waybill:traces_failed_total"] == 2

        store.unlink()
        os.rename(tmp_path / "aside", store)
        assert_stored(store, "kept", complete(server, user="kept"))
        now = metrics(server)
    assert now["waybill:traces_stored_total"] == 1
    buckets = [count for name, count in now.items() if "trace_latency_seconds_bucket" in name]
    assert buckets == sorted(buckets) and buckets[-2] > 0
    assert buckets[-1] == now["waybill:trace_latency_seconds_count"] == 3


def test_shutdown_aborts_answers_and_stores_the_open_requests(tmp_path):
    request = ENDLESS | {"n": 200, "return_token_ids": True}
    flags = [*replay_flags(tmp_path), "--threads", 1, "--max-num-seqs", 4]
    with serve(*flags) as server, ThreadPoolExecutor() as pool:
        whole = pool.submit(server.post, COMPLETIONS, **request, user="cut")
        wait_until(lambda: metrics(server)["fastdeploy:generation_tokens_total"] > 0)
        queued = pool.submit(stream, server, COMPLETIONS, **request, user="queued")
        wait_until(lambda: open_choices(server) > 200)
        assert server.stop() == 0
        choices = whole.result()["choices"]
        # Requests are aborted one by one, so its first choices may start in between.
        (never_started,) = pieces_of(queued.result(), 199)
    assert choices[-1]["finish_reason"] == never_started["finish_reason"] == "abort"
    assert_stored(tmp_path, "cut", choices[0])
    assert not (tmp_path / "queued@199").exists()
