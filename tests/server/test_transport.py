import json
import resource
import socket
import time
from contextlib import ExitStack
from http.client import HTTPResponse

import httpx
import pytest
from dialects import ROUTES, read_choices, request_body
from harness.server import serve
from server.calls import (
    COMPLETIONS,
    ENDLESS,
    PROMPT,
    complete,
    connect,
    error_of,
    launch,
    metrics,
    open_choices,
    parse_events,
    pieces_of,
    raw_post,
    wait_until,
)

SHORT = {"prompt": PROMPT, "max_tokens": 2, "temperature": 0}
PLACES = 128  # For requests, of 256 descriptors.


def read_response(client: socket.socket) -> httpx.Response:
    with HTTPResponse(client) as response:
        response.begin()
        return httpx.Response(response.status, content=response.read())


def read_to_the_end(client: socket.socket) -> bytes:
    with client.makefile("rb") as file:
        return file.read()


def text_of(response: httpx.Response) -> str:
    return response.json()["choices"][0]["text"]


def test_a_body_over_the_limit_gets_413():
    with serve("--max-body-bytes", 1000) as server:
        body = json.dumps(SHORT).encode()
        assert server.http.post(COMPLETIONS, content=body.ljust(1000)).status_code == 200
        for content in (body.ljust(1001), body.ljust(8 << 20), iter([body, b" " * 1000])):
            error = error_of(server.http.post(COMPLETIONS, content=content), 413)
            assert "1000 bytes" in error["message"]


def test_expect_continue_is_answered_before_the_body(server):
    head, body = raw_post(COMPLETIONS, SHORT).split(b"\r\n\r\n")
    with connect(server) as client:
        client.sendall(head + b"\r\nExpect: 100-continue\r\n\r\n")
        assert client.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        client.sendall(body)
        assert text_of(read_response(client)) == "The sum"


def test_one_connection_serves_streams_errors_and_split_requests(server):
    with connect(server) as client:
        client.sendall(raw_post(COMPLETIONS, SHORT | {"stream": True}))
        assert parse_events(read_response(client).text)
        client.sendall(raw_post(COMPLETIONS, {}))
        error_of(read_response(client))
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        for byte in raw_post(COMPLETIONS, SHORT):
            client.sendall(bytes([byte]))
        assert text_of(read_response(client)) == "The sum"


def test_pipelined_requests_are_answered_in_order(server):
    with connect(server) as client:
        last = b"HEAD /health?probe=1 HTTP/1.1\r\nConnection: close\r\n\r\n"
        client.sendall(raw_post(COMPLETIONS, SHORT) + last)
        _, first, second = read_to_the_end(client).split(b"HTTP/1.1 200 OK\r\n")
    assert b"The sum" in first
    assert second.endswith(b"\r\n\r\n")


def test_a_stream_to_an_old_client_is_not_chunked(server):
    with connect(server) as client:
        client.sendall(raw_post(COMPLETIONS, SHORT | {"stream": True}, version="1.0"))
        _, body = read_to_the_end(client).decode().split("\r\n\r\n")
    assert "".join(piece["text"] for piece in pieces_of(parse_events(body), 0)) == "The sum"


@pytest.mark.parametrize(
    ("message", "status"),
    [
        (b"hello\r\n\r\n", 400),
        (b"GET /\xff HTTP/1.1\r\n\r\n", 404),
        (b"POST /v1/completions HTTP/1.1\r\nContent-Length: -1\r\n\r\n", 400),
        (b"POST /v1/completions HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n", 400),
        (b"POST /v1/completions HTTP/1.1\r\nContent-Length: 536870913\r\n\r\n", 413),
        (b"GET /health HTTP/1.1\r\nX: " + b"x" * 100_000 + b"\r\n\r\n", 431),
    ],
    ids=lambda case: str(case)[:40],
)
def test_a_broken_message_gets_a_json_error(server, message, status):
    with connect(server) as client:
        client.sendall(message)
        error_of(read_response(client), status)


@pytest.mark.parametrize("streamed", [False, True])
def test_hanging_up_aborts_running_and_queued_choices(server, streamed):
    successes = metrics(server)["fastdeploy:request_success_total"]
    with connect(server) as running, connect(server) as queued:
        for count, client in enumerate([running, queued], start=1):
            client.sendall(raw_post(COMPLETIONS, ENDLESS | {"stream": streamed}))
            wait_until(lambda count=count: open_choices(server) == count * ENDLESS["n"])
        queued.close()
        wait_until(lambda: open_choices(server) == ENDLESS["n"])
    wait_until(lambda: open_choices(server) == 0)
    assert metrics(server)["fastdeploy:request_success_total"] == successes


def test_a_client_that_does_not_read_holds_nothing_up_and_loses_nothing(server):
    # Its 8 MB are more than the sockets' buffers take.
    request = {"prompt": PROMPT, "seed": 1, "max_tokens": 600, "ignore_eos": True}
    request |= {"logprobs": 384, "return_tokens_as_token_ids": True, "return_token_ids": True}
    successes = metrics(server)["fastdeploy:request_success_total"]
    with connect(server) as client:
        client.sendall(raw_post(COMPLETIONS, request | {"stream": True}))
        wait_until(lambda: metrics(server)["fastdeploy:request_success_total"] > successes)
        pieces = pieces_of(parse_events(read_response(client).text), 0)
    expected = complete(server, **request | {"logprobs": None})["token_ids"]
    assert [token for piece in pieces for token in piece["token_ids"]] == expected


@pytest.fixture
def crowd():
    """Opens a connection to a server that has 256 descriptors, and sends it a message."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with launch("--threads", 1, max_files=256) as server, ExitStack() as stack:
        server.wait_until_healthy()

        def send(message: bytes = b"") -> socket.socket:
            client = stack.enter_context(connect(server))
            client.sendall(message)
            return client

        yield send


def test_more_clients_than_descriptors_are_served_or_told_to_retry(crowd):
    def ask(route):
        return crowd(raw_post(route, request_body(route, [5], max_tokens=2, temperature=0)))

    left = [ROUTES[i % 4] for i in range(1000)]
    outputs = []
    while left:
        clients, left = [(route, ask(route)) for route in left], []
        served = len(outputs)
        for route, client in clients:
            with client:
                response = read_response(client)
            if response.status_code == 200:
                outputs += [choice.tokens for choice in read_choices(route, response.content)]
            else:
                assert "ulimit -n" in error_of(response, 429)["message"]
                left.append(route)
        assert len(outputs) - served >= min(len(clients), PLACES)
    assert outputs == [outputs[0]] * 1000


def test_idle_connections_make_way_and_cost_no_request_its_place(crowd):
    silent = [crowd() for _ in range(200)]
    clients = [crowd(raw_post(COMPLETIONS, SHORT)) for _ in range(PLACES)]
    assert {text_of(read_response(client)) for client in clients} == {"The sum"}
    error_of(read_response(silent[0]), 429)


@pytest.mark.parametrize("silent", [False, True])
def test_health_answers_within_a_second_behind_a_thousand_clients(crowd, silent):
    for _ in range(1000):
        crowd(b"" if silent else raw_post(COMPLETIONS, ENDLESS | {"n": 8}))
    start = time.monotonic()
    assert read_response(crowd(b"GET /health HTTP/1.1\r\n\r\n")).status_code == 200
    assert time.monotonic() - start < 1


def test_with_every_descriptor_taken_a_pause_can_end(crowd):
    assert read_response(crowd(raw_post("/pause_generation", {}))).status_code == 200
    clients = [crowd(raw_post(COMPLETIONS, SHORT)) for _ in range(300)]
    assert read_response(crowd(raw_post("/continue_generation", {}))).status_code == 200
    assert {read_response(client).status_code for client in clients} == {200, 429}


def test_a_pooled_connection_outlasts_the_five_seconds_of_other_servers(server):
    with connect(server) as client:
        for idle_seconds in 0, 5.5:
            time.sleep(idle_seconds)
            client.sendall(raw_post(COMPLETIONS, SHORT))
            assert text_of(read_response(client)) == "The sum"


def test_a_full_queue_answers_429_and_recovers():
    with serve("--max-queued-requests", 2, "--max-num-seqs", 1, "--threads", 1) as server:
        with connect(server) as client:
            client.sendall(raw_post(COMPLETIONS, ENDLESS))
            wait_until(lambda: open_choices(server) > 0)
            error_of(server.http.post(COMPLETIONS, json=SHORT | {"prompt": ["a"] * 3}), 429)
        wait_until(lambda: open_choices(server) == 0)
        assert text_of(server.http.post(COMPLETIONS, json=SHORT)) == "The sum"
