"""The trainer's side of the `local`, `redis` and `rdma` stores."""

import asyncio
import json
import operator
import re
import struct
import zlib
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from waybill.trace import RoutingShape, Trace, TraceError, as_array, checked, parse_npy, parse_raw

_Result = TypeVar("_Result")

_FORMAT_VERSION = 1
_KEY = re.compile(r"\w[\w.:=+-]{0,199}(@\d+)?", re.ASCII)
_ATTEMPTS = 3
_FIELD_TYPES = {
    "id": str,
    "rows": int,
    "stored_rows": int,
    "fused": bool,
    "dtype": str,
    "num_layers": int,
    "moe_layers": list,
    "num_experts": int,
    "top_k": int,
    "tokens_crc32": int,
}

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
        record, trace = self._read(key)
        if tokens is not None and _crc32(tokens) != record["tokens_crc32"]:
            raise TraceError(
                f"the trace {key!r} is not of these tokens; pass those of the prompt and the "
                "output together, and give each rollout its own id"
            )
        return trace

    def save(self, key: str, folder: str | PathLike[str]) -> None:
        """Copies the trace, unpadded, into a local store that lacks it, as for `waybill trace`."""
        record, trace = self._read(key)
        Path(folder, ".meta").mkdir(parents=True, exist_ok=True)
        Path(folder, key).mkdir()
        for layer in _layers(record):
            Path(folder, key, f"layer_{layer}.pdtensor").write_bytes(_pdtensor(trace[:, layer]))
        record |= {"stored_rows": len(trace), "fused": False, "dtype": "int32"}
        _record_path(folder, key).write_text(json.dumps(record, separators=(",", ":")) + "\n")

    def delete(self, key: str) -> None:
        """Removes the trace and its record. What has no record is not waybill's, and stays."""
        self._delete(key, self.record(key))

    def _read(self, key: str) -> tuple[dict[str, Any], Trace]:
        for _ in range(_ATTEMPTS):
            record = self.record(key)
            if record.get("debug_mode"):
                raise TraceError(
                    f"the trace {key!r} holds positions, not experts; record it without debug_mode"
                )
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
        if len(ids) != record["rows"]:
            raise TraceError(f"the trace {key!r} has {len(ids)} of its {record['rows']} rows")
        shape = (record[field] for field in ("num_layers", "moe_layers", "num_experts", "top_k"))
        return record, checked(ids, RoutingShape(*shape))

    def record(self, key: str) -> dict[str, Any]:
        """The metadata record."""
        if not _KEY.fullmatch(key):
            raise TraceError(f"{key!r} is no key; use the request's `user`, or the reply's `id`")
        text = self._record(key)
        if text is None:
            raise TraceError(f"the store has no trace {key!r}")
        try:
            record: dict[str, Any] = json.loads(text)
            version = operator.index(record["format_version"])
        except (ValueError, KeyError, TypeError) as error:
            raise TraceError(f"the record of {key!r} is damaged") from error
        if version != _FORMAT_VERSION:
            raise TraceError(f"the trace {key!r} has format {version}; update the waybill package")
        for field, kind in _FIELD_TYPES.items():
            if not isinstance(record.get(field), kind):
                raise TraceError(f"the record of {key!r} is damaged: {field} is no {kind.__name__}")
        return record

    @abstractmethod
    def _record(self, key: str) -> bytes | None: ...

    @abstractmethod
    def _ids(self, key: str, record: dict[str, Any]) -> NDArray[Any]:
        """The real rows, as [rows, MoE layers, top-k]."""

    @abstractmethod
    def _delete(self, key: str, record: dict[str, Any]) -> None:
        """The record goes first, since it vouches for the arrays."""


class LocalStore(TraceStore):
    """The folder that `local_store_dir` names."""

    def __init__(self, folder: str | PathLike[str]) -> None:
        self._folder = Path(folder)

    def _record(self, key: str) -> bytes | None:
        try:
            return _record_path(self._folder, key).read_bytes()
        except FileNotFoundError:
            return None

    def _ids(self, key: str, record: dict[str, Any]) -> NDArray[Any]:
        arrays = [_map_pdtensor(file) for file in self._files(key, record)]
        return _real_rows(arrays[0] if record["fused"] else arrays, record)

    def _delete(self, key: str, record: dict[str, Any]) -> None:
        _record_path(self._folder, key).unlink(missing_ok=True)
        for file in self._files(key, record):
            file.unlink(missing_ok=True)
        with suppress(OSError):  # It is gone already, or holds somebody's other files.
            (self._folder / key).rmdir()

    def _files(self, key: str, record: dict[str, Any]) -> list[Path]:
        names = [key] if record["fused"] else [f"layer_{i}" for i in _layers(record)]
        return [self._folder / key / f"{name}.pdtensor" for name in names]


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

    def _delete(self, key: str, record: dict[str, Any]) -> None:
        self._client.unlink(f"waybill:{key}")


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
        values = self._get(_array_keys(key, record))
        if any(value is None for value in values):
            raise TraceError(f"p2pstore cannot fetch {key!r}; a trace ends with its server")
        layers = parse_raw(values[0], record["dtype"], shape) if record["fused"] else values
        return _real_rows(layers, record)

    def _delete(self, key: str, record: dict[str, Any]) -> None:
        for keys in [f"{key}/meta"], _array_keys(key, record):
            if not all(_wait_for(self._client.delete_batch(keys)).values()):
                raise TraceError(f"p2pstore could not delete {key!r}; its own log says why")

    def _get(self, keys: list[str]) -> list[Any]:
        async def get_each() -> list[Any]:
            return [await self._client.get(key) for key in keys]

        return _wait_for(get_each())


def _wait_for(call: Coroutine[Any, Any, _Result]) -> _Result:
    with ThreadPoolExecutor(1) as thread:  # The caller's own may be running an event loop.
        return thread.submit(lambda: asyncio.run(call)).result()


def _array_keys(key: str, record: dict[str, Any]) -> list[str]:
    return [key] if record["fused"] else [f"{key}_{i}" for i in _layers(record)]


def _record_path(folder: str | PathLike[str], key: str) -> Path:
    return Path(folder, ".meta", f"{key}.json")


def _crc32(tokens: Any) -> int:
    return zlib.crc32(as_array(tokens).astype("<i4").tobytes())


def _layers(record: dict[str, Any]) -> range:
    return range(len(record["moe_layers"]))


def _real_rows(layers: Any, record: dict[str, Any]) -> NDArray[Any]:
    if any(layer.shape != (record["stored_rows"], record["top_k"]) for layer in layers):
        raise TraceError(f"the arrays of {record['id']!r} are not those that its record describes")
    return np.stack([layer[: record["rows"]] for layer in layers], axis=1)


def _pdtensor(layer: Trace) -> bytes:
    shape = struct.pack("<cIcI", b"J", layer.shape[0], b"J", layer.shape[1])
    header = b"\x80\x04cnumpy\nndarray\n((" + shape + b"tX\x03\0\0\0<i4cbuiltins\nbytearray\nB"
    return header + struct.pack("<I", layer.nbytes) + layer.tobytes() + _PDTENSOR_FOOTER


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
