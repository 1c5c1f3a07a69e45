"""Requests and checks that the server's tests share."""

import json
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import httpx
import numpy as np
from dialects import ROUTES
from harness.locations import program
from harness.server import Server

CHAT, COMPLETIONS, SGLANG, VLLM = ROUTES

# Of the embedded model.
VOCABULARY = 384
CONTEXT = 2048
EOS = 2
QUESTION = [{"role": "user", "content": "What is 27 + 45?"}]
PROMPT = "<s>User: What is 27 + 45?\nAssistant: "

# Two million tokens: it ends only if something aborts it.
ENDLESS = {"prompt": PROMPT, "n": 1024, "max_tokens": 2000, "ignore_eos": True}


def complete(server: Server, **fields: Any) -> dict:
    """The first choice, with its ids."""
    body = {"prompt": PROMPT, "max_tokens": 24, "return_token_ids": True} | fields
    return server.post(COMPLETIONS, **body)["choices"][0]


def distribution(server: Server, **fields: Any) -> np.ndarray:
    """The log-probability of each token, by default at a position where several are likely."""
    request = {"prompt": "<s>User: What is ", "max_tokens": 1, "logprobs": VOCABULARY} | fields
    choice = complete(server, **request, return_tokens_as_token_ids=True)
    (tops,) = choice["logprobs"]["top_logprobs"]
    return np.array([tops.get(f"token_id:{token}", -9999) for token in range(VOCABULARY)])


def log_softmax(logits: np.ndarray) -> np.ndarray:
    return logits - np.logaddexp.reduce(logits)


def parse_events(text: str) -> list[dict]:
    *events, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(event.startswith("data: ") for event in events)
    return [json.loads(event.removeprefix("data: ")) for event in events]


def stream(server: Server, path: str, **body: Any) -> list[dict]:
    response = server.http.post(path, json=body | {"stream": True})
    assert response.status_code == 200, response.text
    assert response.headers["content-type"] == "text/event-stream"
    return parse_events(response.content.decode())


def pieces_of(events: list[dict], index: int) -> list[dict]:
    return [choice for event in events for choice in event["choices"] if choice["index"] == index]


def error_of(response: httpx.Response, status: int = 400) -> dict:
    assert response.status_code == status, response.text
    error = json.loads(response.content.decode())["error"]
    assert list(error) == ["message", "type", "param", "code"]
    return error


def metrics(server: Server) -> dict[str, float]:
    """By name, labels included."""
    lines = server.http.get("/metrics").text.splitlines()
    samples = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
    return {name: float(value) for name, value in samples}


def open_choices(server: Server) -> float:
    now = metrics(server)
    return now["fastdeploy:num_requests_running"] + now["fastdeploy:num_requests_waiting"]


def wait_until(condition: Callable[[], Any]) -> None:
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def connect(server: Server) -> socket.socket:
    url = httpx.URL(server.url)
    return socket.create_connection((url.host, url.port), timeout=120)


def raw_post(path: str, body: dict, version: str = "1.1") -> bytes:
    data = json.dumps(body).encode()
    return f"POST {path} HTTP/{version}\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data


@contextmanager
def launch(*args: Any, max_files: int | None = None) -> Iterator[Server]:
    """A server that listens, but may not be ready."""
    command = [program(), "serve", *map(str, args), "--port", "0"]
    if max_files:
        command = ["bash", "-c", f'ulimit -n {max_files} && exec "$@"', "bash", *command]
    server = Server(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
    try:
        wait_until(lambda: server.url or server.process.poll() is not None)
        assert server.url, server.log
        server.http.base_url = server.url
        yield server
    finally:
        server.http.close()
        server.stop()
