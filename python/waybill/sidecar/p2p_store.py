"""The `rdma` store: puts the server's traces into p2pstore, and holds them for readers to pull."""

import asyncio
import json
import re
import socket
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from waybill.sidecar.channel import Frame, SidecarError, serve


class TraceStore:
    """A trace's record is put last and deleted first, so it vouches for the arrays."""

    def __init__(self) -> None:
        self._client: Any = None
        self._loop = asyncio.new_event_loop()
        self._layers = 0
        self._fused = False

    def open(self, request: Frame) -> None:
        self._layers, self._fused = request.fields["layers"], request.fields["fused"]
        self._client = _connect(request.fields["server"])

    def put(self, request: Frame) -> None:
        """The payload is each trace's uint16 ids, as [rows, MoE layers, K]."""
        arrays: dict[str, Any] = {}
        records: dict[str, bytes] = {}
        keys = []
        ids: NDArray[np.uint16] = np.frombuffer(request.payload, "<u2")
        for trace in request.fields["traces"]:
            key, record = trace["key"], json.loads(trace["record"])
            shape = record["rows"], self._layers, record["top_k"]
            rows, ids = np.split(ids, [np.prod(shape)])
            if record["stored_rows"] > 0:  # p2pstore cannot return an empty value.
                values = self._lay_out(rows.reshape(shape), record)
                arrays.update(zip(self._array_keys(key), values, strict=True))
            records[_record_key(key)] = trace["record"].encode()
            keys.append(key)
        try:
            self._run("delete", self._client.delete_batch(list(records)))
            self._run("put", self._client.batch_put(arrays))
            self._run("put", self._client.batch_put(records))
        except SidecarError:
            with suppress(SidecarError):
                self._erase(keys)
            raise

    def erase(self, request: Frame) -> None:
        self._erase(request.fields["keys"])

    def close(self) -> None:
        """Withdraws this process's keys, whose bytes end with it."""
        if self._client is not None:
            self._client.close()

    def _erase(self, keys: list[str]) -> None:
        self._run("delete", self._client.delete_batch([_record_key(key) for key in keys]))
        arrays = [array for key in keys for array in self._array_keys(key)]
        self._run("delete", self._client.delete_batch(arrays))

    def _array_keys(self, key: str) -> list[str]:
        return [key] if self._fused else [f"{key}_{layer}" for layer in range(self._layers)]

    def _lay_out(self, rows: NDArray[np.uint16], record: Mapping[str, Any]) -> list[Any]:
        layers = np.empty((self._layers, record["stored_rows"], record["top_k"]), record["dtype"])
        layers.view(np.uint8).fill(0xFF)
        layers[:, : len(rows)] = rows.swapaxes(0, 1)
        # RDMA registers each value's memory, and refuses ranges that share any.
        return [layers.tobytes()] if self._fused else [layer.copy() for layer in layers]

    def _run(self, action: str, batch: Any) -> None:
        failed = [key for key, done in self._loop.run_until_complete(batch).items() if not done]
        if failed:
            raise SidecarError(f"p2pstore could not {action} {failed[0]!r}; its own log says why")


def _record_key(key: str) -> str:
    return f"{key}/meta"


def _connect(server: str) -> Any:
    try:
        import p2pstore
        import p2pstore.transport  # Loads Mooncake, whatever the protocol.
    except ImportError as error:
        raise SidecarError(
            f"{error}; install waybill's `rdma` extra and libibverbs, or set WAYBILL_PYTHON to an "
            "interpreter that has them"
        ) from error
    try:
        config = p2pstore.P2PConfig(metadata_server=server)
    except ValueError as error:
        # Its message can quote any part of the address, and so a password.
        raise SidecarError(
            'p2pstore refuses "rdma_store_server" or one of its P2P_ variables; write '
            "redis://[[user]:password@]host:port[/db], or its redis+sentinel or redis+cluster form"
        ) from error
    # It is parsed by now, and would only be logged.
    config.metadata_server = re.sub(r"//.*@", "//", server, flags=re.DOTALL)
    if config.protocol == "tcp" and ":" not in config.local_host:
        with socket.create_server((config.local_host, 0)) as probe:
            config.local_host += f":{probe.getsockname()[1]}"
    return p2pstore.P2PClient(config)


def main() -> None:
    store = TraceStore()
    serve({"open": store.open, "put": store.put, "erase": store.erase})
    store.close()


if __name__ == "__main__":
    main()
