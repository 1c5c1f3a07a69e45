"""Starts a server and collects the rollouts that the suite judges."""

import json
import re
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from waybill import LocalStore, ServerError, Trace, serve

# The rollout ids of FastDeploy's two chats, and whether each is streamed.
CHATS = {"r3_chat_completion_stream": True, "r3_chat_completion_nonstream": False}
TOP_LOGPROBS = 20


class SuiteError(Exception):
    """The suite could not run, which says nothing about accuracy."""


@dataclass(frozen=True)
class Rollout:
    tokens: list[int]  # The prompt, then the output.
    top_ids: NDArray[np.int64]  # [output tokens, TOP_LOGPROBS]
    top_logprobs: NDArray[np.float64]
    trace: Trace

    def equals(self, other: "Rollout") -> bool:
        return all(np.array_equal(value, vars(other)[name]) for name, value in vars(self).items())


@dataclass(frozen=True)
class Rollouts:
    alone: dict[str, Rollout]  # The two chats, each on an idle server with nothing cached.
    batched: dict[str, list[Rollout]]  # Each of them again, among the sampled ones.
    sampled: list[Rollout]


class Client:
    def __init__(self, url: str, store: Path, max_tokens: int) -> None:
        self._url, self._store, self._max_tokens = url, LocalStore(store), max_tokens
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def collect(self, prompts: Sequence[str], samples: int) -> Rollouts:
        def chat(name: str, key: str, salt: str) -> Rollout:
            prompt = prompts[list(CHATS).index(name) % len(prompts)]
            return self._ask(
                prompt, user=key, cache_salt=salt, stream=CHATS[name], top_p=0, seed=13
            )

        alone = {name: chat(name, name, salt=name) for name in CHATS}
        with ThreadPoolExecutor(samples + 2 * len(CHATS)) as pool:
            sampled = [
                pool.submit(self._ask, prompts[i % len(prompts)], user=f"sample-{i}", seed=i)
                for i in range(samples)
            ]
            # One repeat may take its prompt from the cache, and the other must compute it.
            batched = {
                name: [
                    pool.submit(chat, name, f"{salt}-2", salt) for salt in (name, f"{name}-cold")
                ]
                for name in CHATS
            }
        return Rollouts(
            alone,
            {name: [repeat.result() for repeat in repeats] for name, repeats in batched.items()},
            [sample.result() for sample in sampled],
        )

    def _ask(self, prompt: str, **fields: Any) -> Rollout:
        body = {
            "messages": [{"role": "user", "content": prompt}],
            "temperature": 1,
            "max_tokens": self._max_tokens,
            "logprobs": True,
            "top_logprobs": TOP_LOGPROBS,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        events = self._post(body | fields)
        choices = [choice for event in events for choice in event["choices"]]
        tokens = events[0]["prompt_token_ids"] + [t for c in choices for t in c["token_ids"]]
        tops = [entry["top_logprobs"] for c in choices for entry in c["logprobs"]["content"]]
        return Rollout(
            tokens,
            np.array([[int(t["token"].removeprefix("token_id:")) for t in top] for top in tops]),
            np.array([[t["logprob"] for t in top] for top in tops]),
            self._store.read(fields["user"], tokens),
        )

    def _post(self, body: dict[str, Any]) -> list[Any]:
        """A stream's events, or the whole reply as the only one."""
        request = urllib.request.Request(
            f"{self._url}/v1/chat/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        try:
            with self._opener.open(request) as response:
                reply = response.read()
        except urllib.error.HTTPError as error:
            raise SuiteError(f"the server refused a chat: {error.read().decode()}") from error
        texts = re.findall(rb"(?m)^data: (\{.*)$", reply) if body.get("stream") else [reply]
        events = [json.loads(text) for text in texts]
        if "error" in events[-1]:
            raise SuiteError(f"a chat failed: {events[-1]['error']['message']}")
        return events


@contextmanager
def serving(program: str, arguments: Sequence[str], store: Path) -> Iterator[str]:
    """Runs `waybill serve` with its traces in `store`, and yields its URL."""
    config = {"enable_routing_replay": True, "local_store_dir": str(store), "pad_to_max_len": False}
    try:
        server = serve(*arguments, "--routing-replay-config", json.dumps(config), program=program)
    except ServerError as error:
        raise SuiteError(error) from error
    with server:
        try:
            yield server.url
        except (SuiteError, OSError) as error:
            server.stop()
            raise SuiteError(f"{error}. Its log:\n{server.log}") from error
