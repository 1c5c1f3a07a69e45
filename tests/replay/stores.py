"""Real stores on loopback. `read` uses no code of waybill's; `reader` is the package's own."""

import asyncio
import io
import json
import pickle
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import waybill
from harness.traces import replay_flags
from server.calls import wait_until
from support.host import free_port

PASSWORD = "correct-horse"


class Valkey:
    """Keeps what it has acknowledged through a kill."""

    def __init__(self, folder: Path) -> None:
        self._redis = pytest.importorskip("redis")
        if shutil.which("valkey-server") is None:
            pytest.skip("valkey-server is not installed")
        self._folder, self._port = folder, free_port()
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self._port}/1"
        self.client = self._redis.Redis.from_url(self.url)
        self.start()

    def start(self) -> None:
        flags = f"--bind 127.0.0.1 --port {self._port} --requirepass {PASSWORD} --appendonly yes"
        self.process = subprocess.Popen(
            ["valkey-server", *flags.split(), "--appendfsync", "always", "--dir", self._folder],
            stdout=subprocess.DEVNULL,
        )
        wait_until(self._answers)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def _answers(self) -> bool:
        assert self.process.poll() is None, "valkey-server ended"
        try:
            return self.client.ping()
        except self._redis.ConnectionError:
            return False


def real_rows(record: dict, layers: np.ndarray) -> np.ndarray:
    """Checks one of FastDeploy's layouts against its record. Returns [rows, MoE layers, K]."""
    assert layers.shape == (len(record["moe_layers"]), record["stored_rows"], record["top_k"])
    assert layers.dtype == record["dtype"]
    padding = layers[:, record["rows"] :]
    assert (padding == {"uint8": 255, "uint16": 65535}.get(record["dtype"], -1)).all()
    return layers[:, : record["rows"]].swapaxes(0, 1)


class LocalStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.reader = waybill.LocalStore(folder)

    def flags(self, **options) -> list[str]:
        return replay_flags(self.folder, **options)

    def keys(self) -> set[str]:
        return {path.name for path in self.folder.glob("[!.]*")}

    def record(self, key: str) -> dict:
        return json.loads((self.folder / ".meta" / f"{key}.json").read_text())

    def read(self, key: str) -> np.ndarray:
        record = self.record(key)
        names = [key] if record["fused"] else [f"layer_{i}" for i in layers_of(record)]
        files = [self.folder / key / f"{name}.pdtensor" for name in names]
        arrays = [pickle.loads(file.read_bytes()) for file in files]
        return real_rows(record, arrays[0] if record["fused"] else np.stack(arrays))


class RedisStore:
    def __init__(self, valkey: Valkey) -> None:
        self.valkey = valkey
        self.reader = waybill.RedisStore(valkey.url)

    def flags(self, **options) -> list[str]:
        own = {"routing_store_type": "redis", "redis_url": self.valkey.url}
        return replay_flags(Path("unused"), **own | options)

    def keys(self) -> set[str]:
        return {key.decode().removeprefix("waybill:") for key in self.valkey.client.scan_iter()}

    def record(self, key: str) -> dict:
        return json.loads(self.valkey.client.hget(f"waybill:{key}", "meta"))

    def read(self, key: str) -> np.ndarray:
        rows = np.load(io.BytesIO(self.valkey.client.hget(f"waybill:{key}", "trace")))
        return real_rows(self.record(key), rows.swapaxes(0, 1))


class RdmaStore:
    def __init__(self, valkey: Valkey) -> None:
        p2pstore = pytest.importorskip("p2pstore")
        self.valkey = valkey
        address = f"127.0.0.1:{free_port()}"
        config = p2pstore.P2PConfig(metadata_server=valkey.url, protocol="tcp", local_host=address)
        self.client = p2pstore.P2PClient(config)
        self.reader = waybill.P2PStore(self.client)

    def flags(self, **options) -> list[str]:
        own = {"routing_store_type": "rdma", "rdma_store_server": self.valkey.url}
        return replay_flags(Path("unused"), **own | options)

    def keys(self) -> set[str]:
        return {key.removesuffix("/meta") for key in self.client.list() if key.endswith("/meta")}

    def get(self, key: str):
        return asyncio.run(self.client.get(key))

    def record(self, key: str) -> dict:
        return json.loads(self.get(f"{key}/meta"))

    def read(self, key: str) -> np.ndarray:
        record = self.record(key)
        shape = len(record["moe_layers"]), record["stored_rows"], record["top_k"]
        if record["stored_rows"] == 0:
            layers = np.empty(shape, record["dtype"])
        elif record["fused"]:
            layers = np.frombuffer(self.get(key), record["dtype"]).reshape(shape)
        else:
            layers = np.stack([self.get(f"{key}_{i}") for i in layers_of(record)])
        return real_rows(record, layers)


def layers_of(record: dict) -> range:
    return range(len(record["moe_layers"]))
