"""Readers of the `local`, `redis` and `rdma` stores."""

import asyncio
import json
import re
import zlib
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from waybill.trace import RoutingShape, Trace, TraceError, as_array, checked, parse_npy, parse_raw

_FORMAT_VERSION = 1
_KEY = re.compile(r"\w[\w.:=+-]{0,199}(@\d+)?", re.ASCII)
_ATTEMPTS = 3

# The one pickle that the server writes. It is matched, never run.
_PDTENSOR_HEADER = re.compile(
    rb"\x80\x04cnumpy\nndarray\n\(\((?P<shape>(?:J....){2,3})tX\x03\0\0\0(?P<dtype><i4|\|u1|<u2)"
    rb"cbuiltins\nbytearray\nB....",
    re.DOTALL,
)
_PDTENSOR_FOOTER = b"\x85RtR."


class TraceStore(ABC):
    """A key is a rollout's id, followed by `@c` for a choice c above 0."""

    def read(self, key: str, tokens: Any = None) -> Trace:
        """The trace, without padding. Given the rollout's token ids, checks that it is theirs."""
        for _ in range(_ATTEMPTS):
            record = self.record(key)
            try:
                ids = self._ids(key, record)
            except TraceError:
                if self.record(key) == record:
                    raise
                continue
            if self.record(key) == record:  # Or else the key was used again meanwhile.
                break
        else:
            raise TraceError(
                f"the trace {key!r} keeps being replaced; give each rollout its own id"
            )
        if tokens is not None and _crc32(tokens) != record["tokens_crc32"]:
            raise TraceError(
                f"the trace {key!r} is not of these tokens; pass those of the prompt and the "
                "output together, and give each rollout its own id"
            )
        if len(ids) != record["rows"]:
            raise TraceError(f"the trace {key!r} has {len(ids)} of its {record['rows']} rows")
        shape = (record[field] for field in ("num_layers", "moe_layers", "num_experts", "top_k"))
        return checked(ids, RoutingShape(*shape))

    def record(self, key: str) -> dict[str, Any]:
        """The metadata record."""
        if not _KEY.fullmatch(key):
            raise TraceError(f"{key!r} is no key; use the request's `user`, or the reply's `id`")
        text = self._record(key)
        if text is None:
            raise TraceError(f"the store has no trace {key!r}")
        try:
            record: dict[str, Any] = json.loads(text)
            version = record["format_version"]
        except (ValueError, KeyError, TypeError) as error:
            raise TraceError(f"the record of {key!r} is damaged") from error
        if version != _FORMAT_VERSION:
            raise TraceError(f"the trace {key!r} has format {version}; update the waybill package")
        return record

    @abstractmethod
    def _record(self, key: str) -> bytes | None: ...

    @abstractmethod
    def _ids(self, key: str, record: dict[str, Any]) -> NDArray[Any]:
        """The real rows, as [rows, MoE layers, top-k]."""


class LocalStore(TraceStore):
    """The folder that `local_store_dir` names."""

    def __init__(self, folder: str | PathLike[str]) -> None:
        self._folder = Path(folder)

    def _record(self, key: str) -> bytes | None:
        try:
            return (self._folder / ".meta" / f"{key}.json").read_bytes()
        except FileNotFoundError:
            return None

    def _ids(self, key: str, record: dict[str, Any]) -> NDArray[Any]:
        names = [key] if record["fused"] else [f"layer_{i}" for i in _layers(record)]
        arrays = [_map_pdtensor(self._folder / key / f"{name}.pdtensor") for name in names]
        return _real_rows(arrays[0] if record["fused"] else arrays, record)


class RedisStore(TraceStore):
    """Takes the server's `redis_url`, or a client of `redis` or `valkey` that returns bytes."""

    def __init__(self, client: Any) -> None:
        if isinstance(client, str):
            import redis

            client = redis.Redis.from_url(client)
        self._client = client

    def _record(self, key: str) -> bytes | None:
        record: bytes | None = self._client.hget(f"waybill:{key}", "meta")
        return record

    def _ids(self, key: str, record: dict[str, Any]) -> NDArray[Any]:
        return parse_npy(self._client.hget(f"waybill:{key}", "trace") or b"")


class P2PStore(TraceStore):
    """Takes a `p2pstore.P2PClient` that has the server's `rdma_store_server`."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def _record(self, key: str) -> bytes | None:
        (record,) = self._get([f"{key}/meta"])
        return None if record is None else bytes(record)

    def _ids(self, key: str, record: dict[str, Any]) -> NDArray[Any]:
        shape = len(record["moe_layers"]), record["stored_rows"], record["top_k"]
        if record["stored_rows"] == 0:  # p2pstore holds no empty values.
            return _real_rows(np.empty(shape, np.int32), record)
        values = self._get([key] if record["fused"] else [f"{key}_{i}" for i in _layers(record)])
        if any(value is None for value in values):
            raise TraceError(f"p2pstore cannot fetch {key!r}; a trace ends with its server")
        layers = parse_raw(values[0], record["dtype"], shape) if record["fused"] else values
        return _real_rows(layers, record)

    def _get(self, keys: list[str]) -> list[Any]:
        async def get_each() -> list[Any]:
            return [await self._client.get(key) for key in keys]

        with ThreadPoolExecutor(1) as thread:  # The caller's own may be running an event loop.
            return thread.submit(asyncio.run, get_each()).result()


def _crc32(tokens: Any) -> int:
    return zlib.crc32(as_array(tokens).astype("<i4").tobytes())


def _layers(record: dict[str, Any]) -> range:
    return range(len(record["moe_layers"]))


def _real_rows(layers: Any, record: dict[str, Any]) -> NDArray[Any]:
    if any(layer.shape != (record["stored_rows"], record["top_k"]) for layer in layers):
        raise TraceError(f"the arrays of {record['id']!r} are not those that its record describes")
    return np.stack([layer[: record["rows"]] for layer in layers], axis=1)


def _map_pdtensor(path: Path) -> NDArray[Any]:
    """Mapped, so that the padding is never read."""
    try:
        data = np.memmap(path, mode="r").data
    except (FileNotFoundError, ValueError) as error:
        raise TraceError(f"{path} is missing or empty") from error
    header = _PDTENSOR_HEADER.match(data)
    if header is None or bytes(data[-len(_PDTENSOR_FOOTER) :]) != _PDTENSOR_FOOTER:
        raise TraceError(f"{path} is cut short, or waybill did not write it")
    shape = np.frombuffer(header["shape"], "S1,<i4")["f1"].tolist()
    return parse_raw(data[header.end() : -len(_PDTENSOR_FOOTER)], header["dtype"].decode(), shape)
