"""Starts groups of ranks, and asks them what one rank must answer alike."""

import json
import re
import subprocess
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from os import environ
from typing import Any

import httpx
from harness import Server, program
from harness.server import PATIENCE_SECONDS
from server.calls import COMPLETIONS, wait_until
from support.host import is_alive

MODEL_FLAGS = ["--quantization", "w4afp8", "--max-total-tokens", 8192]
RETURNED_TRACES = ["--enable-return-routed-experts"]
# The manual promises five seconds. The rest is for a loaded machine, and the sum is still too short
# for the default --rank-timeout to have done the work.
EXIT_SECONDS = 5 + 8


class Node(Server):
    """A launcher and its ranks."""

    def urls(self, count: int) -> list[str]:
        """Those of its ranks that have ports, once they are ready."""
        wait_until(lambda: self.log.count("ready to serve") == count or self.has_ended())
        found = dict(re.findall(r"rank (\d+): listening on (\S+)", self.log))
        assert not self.has_ended()
        return [found[rank] for rank in sorted(found, key=int)]

    def has_ended(self) -> bool:
        return self.process.poll() is not None

    def pids(self) -> dict[int, int]:
        return {int(r): int(pid) for r, pid in re.findall(r"rank (\d+): process (\d+)", self.log)}

    def expect_exit(self, status: int, deadline: float) -> None:
        """Of the launcher and of every rank."""
        wait_until(lambda: self.has_ended() and not any(map(is_alive, self.pids().values())))
        assert time.monotonic() < deadline
        assert self.stop() == status

    def error(self) -> str:
        (line,) = re.findall(r"waybill: error: (.*)", self.log)
        return line


@contextmanager
def start(*args: Any, env: dict[str, str] | None = None, under: Sequence = ()) -> Iterator[Node]:
    node = Node(
        subprocess.Popen(
            [*map(str, [*under, program(), *args])],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env={**environ, **(env or {})},
            encoding="utf-8",
            errors="replace",
        )
    )
    try:
        yield node
    except Exception as error:
        error.add_note(f"The launcher's log:\n{node.log}")
        raise
    finally:
        node.http.close()
        node.stop()


def post(url: str, path: str, **body: Any) -> Any:
    response = httpx.post(url + path, json=body, timeout=PATIENCE_SECONDS, trust_env=False)
    assert response.status_code == 200, response.text
    return response.json()


def prompt(theme: int, size: int) -> list[int]:
    return [3 + (theme * 31 + i * i) % 380 for i in range(size)]


def roll_out(url: str, theme: int, size: int = 70, **fields: Any) -> list[tuple]:
    """Each choice's ids, log-probabilities and returned trace."""
    body = {"prompt": prompt(theme, size), "seed": theme, "max_tokens": 8, "n": 2, "logprobs": 1}
    body |= {"ignore_eos": True, "return_token_ids": True, "return_routed_experts": True}
    reply = post(url, COMPLETIONS, **body | fields)
    lone_trace = reply["sglext"]["routed_experts"]
    return [
        (choice["token_ids"], choice["logprobs"], choice.get("routed_experts", lone_trace))
        for choice in reply["choices"]
    ]


def roll_out_all(urls: list[str], themes: int = 8) -> list[list[tuple]]:
    """At once, with the ports taking turns."""
    with ThreadPoolExecutor(themes) as pool:
        return list(pool.map(lambda i: roll_out(urls[i % len(urls)], i), range(themes)))


@contextmanager
def open_request(url: str, expected: list[int]) -> Iterator[list[dict]]:
    """Runs the block while a stream of many greedy choices is open, then lists how they ended.

    Every token that arrives must be the expected one. A lost connection ends the list early.
    """
    body = {"prompt": prompt(0, 5), "temperature": 0, "max_tokens": len(expected), "n": 1024}
    body |= {"ignore_eos": True, "return_token_ids": True, "stream": True}
    endings: list[dict] = []
    tokens: dict[int, list[int]] = {}
    client = httpx.Client(timeout=PATIENCE_SECONDS, trust_env=False)
    with client, client.stream("POST", url + COMPLETIONS, json=body) as response:

        def read() -> None:
            with suppress(httpx.TransportError):
                for line in response.iter_lines():
                    event = json.loads(line[6:]) if line.startswith("data: {") else {}
                    if "error" in event:
                        endings.append(event["error"])
                    for choice in event.get("choices", []):
                        tokens.setdefault(choice["index"], []).extend(choice["token_ids"])
                        if choice["finish_reason"] not in (None, "length"):
                            endings.append(choice)

        with ThreadPoolExecutor(1) as pool:
            reading = pool.submit(read)
            wait_until(lambda: tokens or reading.done())
            yield endings
            reading.result()
    assert 0 < sum(map(len, tokens.values())) < 1024 * len(expected)
    assert all(ids == expected[: len(ids)] for ids in tokens.values())


def greedy_tokens(url: str) -> list[int]:
    """What open_request() expects."""
    return roll_out(url, 0, size=5, temperature=0, max_tokens=200, n=1)[0][0]
