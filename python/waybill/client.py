"""What a training loop asks of a server: rollouts, new weights, pauses and its memory."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec, Self, TypeVar

from waybill.replies import trace_from_reply
from waybill.server import ServerError
from waybill.trace import RoutingShape, Trace, as_array

if TYPE_CHECKING:
    import httpx
    from torch import Tensor

_P = ParamSpec("_P")
_R = TypeVar("_R")


@dataclass(frozen=True)
class WeightSpan:
    """The output tokens from `start` to before `end` were drawn under one version."""

    version: str
    start: int
    end: int


@dataclass(frozen=True)
class Rollout:
    prompt: list[int]
    output: list[int]
    logprobs: list[float]  # Of the output, after the temperature and before any cut.
    text: str
    finish_reason: Literal["stop", "length", "abort"]
    weight_versions: list[WeightSpan]
    trace: Trace | None  # None unless asked for, or if aborted before its prompt had run.


@dataclass(frozen=True)
class WeightUpdate:
    version: str
    checksum: str
    tensors_not_sent: list[str]  # These kept their values.
    transport: str


class Client:
    """Threads may share one. A refusal or a lost connection raises `ServerError`.

    `admin_api_key` is for control calls from another host. Only connecting has a time limit.
    """

    def __init__(
        self, url: str, *, api_key: str | None = None, admin_api_key: str | None = None
    ) -> None:
        import httpx

        self._http = httpx.Client(**_connection(url, api_key))
        self._admin = _bearer(admin_api_key)
        self._updating = threading.Lock()  # The server has one open update, so two would mix.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def generate(
        self,
        prompts: Iterable[Sequence[int]],
        *,
        n: int = 1,
        routing: RoutingShape | None = None,
        **sampling: Any,
    ) -> list[Rollout]:
        """`n` rollouts of each prompt, a prompt's together. With `routing` they have traces.

        `sampling` is `/generate`'s `sampling_params`, such as `max_new_tokens` and `temperature`.
        """
        body = _generate_body(prompts, n, routing, sampling)
        with _reaching(self._http.base_url):
            return _rollouts(body, self._http.post("/generate", json=body), routing)

    def update_weights(
        self,
        tensors: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]],
        *,
        version: str | int | None = None,
        transport: Literal["cuda_ipc", "shared_memory", "bytes"] | None = None,
        bucket_bytes: int = 1 << 30,
    ) -> WeightUpdate:
        """Makes a `state_dict()` live, all at once, or raises.

        By default the version counts up, and the transport is the first that works. It needs room
        for one bucket, or for the largest tensor. After a failure the old weights serve, unless the
        server had no room for a second copy: then it may answer 503 until the next whole update.
        """
        from waybill.updates import send_update

        pairs = tensors.items() if isinstance(tensors, Mapping) else tensors
        label = None if version is None else str(version)
        with self._updating:
            used, reply = send_update(self._control, pairs, label, transport, bucket_bytes)
        return _weight_update(used, reply)

    def update_weights_from_disk(
        self, folder: object, *, version: str | int | None = None
    ) -> WeightUpdate:
        """`folder` is a checkpoint's path on the server's host."""
        label = None if version is None else str(version)
        body = {"model_path": str(folder), "weight_version": label}
        with self._updating:
            return _weight_update("disk", self._control("/update_weights_from_disk", json=body))

    def pause(self, mode: Literal["abort", "retract", "in_place", "wait"] = "abort") -> None:
        """Running rollouts end, will recompute their KV, keep it, or finish. New ones wait."""
        self._control("/pause_generation", json={"mode": mode})

    def resume(self) -> None:
        self._control("/continue_generation")

    def abort(self) -> None:
        """Ends every open rollout, with its output so far."""
        self._control("/abort_request", json={"abort_all": True})

    def flush_cache(self) -> None:
        self._control("/flush_cache")

    def release_memory(self, *tags: Literal["weights", "kv_cache"]) -> None:
        """Gives the device's memory back: with no tags, all of it."""
        self._control("/release_memory_occupation", json={"tags": list(tags) or None})

    def restore_memory(self, *tags: Literal["weights", "kv_cache"]) -> None:
        self._control("/resume_memory_occupation", json={"tags": list(tags) or None})

    def model_info(self) -> dict[str, Any]:
        """Has `model_path`, `weight_version` and `weight_checksum`."""
        with _reaching(self._http.base_url):
            return dict(_json(self._http.get("/model_info")))

    def _control(self, path: str, **request: Any) -> Any:
        with _reaching(self._http.base_url):
            return _json(self._http.post(path, headers=self._admin, **request))


def _in_thread(
    method: Callable[Concatenate[Client, _P], _R],
) -> Callable[Concatenate[AsyncClient, _P], Awaitable[_R]]:
    @wraps(method)
    async def call(self: AsyncClient, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        return await asyncio.to_thread(method, self._client, *args, **kwargs)

    return call


class AsyncClient:
    """`Client`'s methods as coroutines. Cancelling `generate` aborts its rollouts."""

    def __init__(
        self, url: str, *, api_key: str | None = None, admin_api_key: str | None = None
    ) -> None:
        import httpx

        self._http = httpx.AsyncClient(**_connection(url, api_key))
        self._client = Client(url, api_key=api_key, admin_api_key=admin_api_key)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._client.close()
        await self._http.aclose()

    async def generate(
        self,
        prompts: Iterable[Sequence[int]],
        *,
        n: int = 1,
        routing: RoutingShape | None = None,
        **sampling: Any,
    ) -> list[Rollout]:
        body = _generate_body(prompts, n, routing, sampling)
        with _reaching(self._http.base_url):
            return _rollouts(body, await self._http.post("/generate", json=body), routing)

    update_weights = _in_thread(Client.update_weights)
    update_weights_from_disk = _in_thread(Client.update_weights_from_disk)
    pause = _in_thread(Client.pause)
    resume = _in_thread(Client.resume)
    abort = _in_thread(Client.abort)
    flush_cache = _in_thread(Client.flush_cache)
    release_memory = _in_thread(Client.release_memory)
    restore_memory = _in_thread(Client.restore_memory)
    model_info = _in_thread(Client.model_info)


def _connection(url: str, api_key: str | None) -> dict[str, Any]:
    import httpx

    return {
        "base_url": url,
        "headers": _bearer(api_key),
        "timeout": httpx.Timeout(None, connect=30),
        # With a limit, paused rollouts could hold the connection that `resume` needs.
        "limits": httpx.Limits(max_connections=None, max_keepalive_connections=32),
        "trust_env": False,
    }


def _bearer(key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


@contextmanager
def _reaching(url: httpx.URL) -> Iterator[None]:
    import httpx

    try:
        yield
    except httpx.TransportError as error:
        raise ServerError(f"no reply from {url}: {error!r}; is the server running?") from error


def _json(response: httpx.Response) -> Any:
    if response.is_success:
        return response.json() if response.content else None
    try:
        reply = response.json()
        message = reply.get("error", reply)["message"]
    except (ValueError, KeyError, TypeError, AttributeError):
        message = response.text
    raise ServerError(f"{response.url.path} answered {response.status_code}: {message}")


def _generate_body(
    prompts: Iterable[Sequence[int]], n: int, routing: RoutingShape | None, sampling: dict[str, Any]
) -> dict[str, Any]:
    arrays = [as_array(prompt) for prompt in prompts]
    if any(array.ndim != 1 for array in arrays):
        raise ValueError("each prompt must be a list of token ids; put a single one in a list")
    return {
        "input_ids": [array.tolist() for array in arrays],
        "sampling_params": sampling | {"n": n},
        "return_logprob": True,
        "return_routed_experts": routing is not None,
    }


def _rollouts(
    body: dict[str, Any], response: httpx.Response, routing: RoutingShape | None
) -> list[Rollout]:
    def read(index: int, reply: dict[str, Any]) -> Rollout:
        info = reply["meta_info"]
        has_trace = info.get("routed_experts") is not None
        return Rollout(
            prompt=body["input_ids"][index // body["sampling_params"]["n"]],
            output=reply["output_ids"],
            logprobs=[triple[0] for triple in info["output_token_logprobs"]],
            text=reply["text"],
            finish_reason=info["finish_reason"]["type"],
            weight_versions=[WeightSpan(**span) for span in info.get("weight_versions", ())],
            trace=trace_from_reply(reply, routing) if routing and has_trace else None,
        )

    return [read(index, reply) for index, reply in enumerate(_json(response))]


def _weight_update(transport: str, reply: Any) -> WeightUpdate:
    return WeightUpdate(
        reply["weight_version"], reply["checksum"], reply["tensors_not_sent"], transport
    )
