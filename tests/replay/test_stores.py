"""Every store holds the same trace, in the form that its readers expect."""

import asyncio
import struct
import subprocess
import zlib

import numpy as np
import pytest
from harness import EMBEDDED_MODEL, program, serve
from replay.stores import PASSWORD, LocalStore
from server.calls import COMPLETIONS, complete, error_of
from support.host import free_port

CONTEXT = 96
GROUP = {
    "prompt": list(range(3, 73)),
    "n": 2,
    "max_tokens": 8,
    "ignore_eos": True,
    "seed": 1,
    "return_token_ids": True,
}
NARROW = {"use_fused_put": True, "routing_dtype": "auto"}


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    """512 experts with top 10, behind a dense layer."""
    from e2e.random_models import TINY, make_model

    folder = tmp_path_factory.mktemp("wide")
    experts = {"moe_num_experts": 512, "moe_k": 10, "moe_intermediate_size": 8}
    make_model("ernie4_5_moe", TINY | experts).save_pretrained(folder, save_original_format=False)
    return folder


@pytest.fixture(scope="module")
def wide_flags(wide_model, device):
    return [wide_model, "--device", device, "--threads", 1, "--max-model-len", CONTEXT]


@pytest.fixture(scope="module")
def reference(wide_flags, tmp_path_factory):
    """The group's traces, from the local store as FastDeploy's defaults have it."""
    store = LocalStore(tmp_path_factory.mktemp("reference"))
    with serve(*wide_flags, *store.flags(pad_to_max_len=True)) as server:
        server.post(COMPLETIONS, user="x", **GROUP)
    traces = [store.read("x"), store.read("x@1")]
    assert traces[0].shape == (77, 2, 10)
    assert traces[0].max() > 500 and (traces[0] != traces[1]).any()
    return traces


@pytest.mark.parametrize(
    ("store", "options", "dtype", "stored_rows"),
    [
        ("local", NARROW | {"pad_to_max_len": True}, "uint16", CONTEXT),
        ("redis", NARROW | {"pad_to_max_len": True}, "uint16", 77),
        ("rdma", {"pad_to_max_len": True}, "int32", CONTEXT),
        ("rdma", NARROW, "uint16", 77),
    ],
    ids=["local", "redis", "rdma", "rdma-fused"],
    indirect=["store"],
)
def test_512_experts_reach_a_store_and_only_the_last_turn_stays(
    store, options, dtype, stored_rows, wide_flags, reference
):
    with serve(*wide_flags, *store.flags(only_last_turn=True, **options)) as server:
        for user in ("x:0:0:1", "x:0:0:10", "x:0:1:1"):
            server.post(COMPLETIONS, user=user, prompt=[3], n=2, max_tokens=1)
        assert store.read("x:0:1:1").shape == (1, 2, 10)
        choices = server.post(COMPLETIONS, user="x:0:1:1", **GROUP)["choices"]
        assert store.keys() == {"x:0:0:10", "x:0:0:10@1", "x:0:1:1", "x:0:1:1@1"}
        for key, choice, trace in zip(["x:0:1:1", "x:0:1:1@1"], choices, reference, strict=True):
            np.testing.assert_array_equal(store.read(key), trace)
            np.testing.assert_array_equal(store.reader.read(key), trace)
            tokens = GROUP["prompt"] + choice["token_ids"]
            record = store.record(key)
            assert record["tokens_crc32"] == zlib.crc32(struct.pack("<78i", *tokens))
            assert (record["format_version"], record["moe_layers"]) == (1, [1, 2])
            assert (record["dtype"], record["stored_rows"]) == (dtype, stored_rows)

        server.post(COMPLETIONS, user="empty:0:0:0", prompt=[3], max_tokens=0)
        assert store.read("empty:0:0:0").shape == (0, 2, 10)
        assert store.reader.read("empty:0:0:0").shape == (0, 2, 10)
    assert server.process.returncode == 0
    assert PASSWORD not in server.log


def test_redis_keeps_what_it_had_and_each_put_sets_the_expiry(redis):
    client = redis.valkey.client
    with serve(*redis.flags(ttl_seconds=5000), "--threads", 1) as server:
        for user in ("old", "renewed"):
            complete(server, user=user)
    assert set(client.hkeys("waybill:old")) == {b"meta", b"trace"}
    with serve(*redis.flags(), "--threads", 1) as server:
        complete(server, user="renewed")
    assert 4000 < client.ttl("waybill:old") <= 5000
    assert client.ttl("waybill:renewed") == -1


def test_p2pstore_has_fastdeploys_keys_and_never_sees_its_traps(rdma, tmp_path):
    assert asyncio.run(rdma.client.put("theirs", b"kept"))
    with serve(*rdma.flags(only_last_turn=True), "--threads", 1) as server:
        for user in ("x:0:0:0", "x:0:1:0"):
            complete(server, user=user)
        layers = [f"x:0:1:0_{i}" for i in range(len(rdma.record("x:0:1:0")["moe_layers"]))]
        assert set(rdma.client.list()) == {"theirs", "x:0:1:0/meta", *layers}

        assert asyncio.run(rdma.client.put("88888888", b"dropped")) and not rdma.get("88888888")
        refused = server.http.post(COMPLETIONS, json={"prompt": "a", "user": "x88888888:0:0:0"})
        assert "p2pstore" in error_of(refused)["message"]
    assert rdma.client.list() == ["theirs"]
    logs = "".join(path.read_text() for path in tmp_path.glob("p2pstorelog/**/*.log"))
    assert "metadata_server" in logs and PASSWORD not in logs


def refusal(flags, tmp_path) -> str:
    """The model has no weights, so only a check that comes before them can be what speaks."""
    (tmp_path / "config.json").write_bytes((EMBEDDED_MODEL / "config.json").read_bytes())
    command = [program(), "serve", tmp_path, "--port", "0", *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=False, timeout=600)
    assert result.returncode == 1
    assert PASSWORD not in result.stdout + result.stderr
    return result.stderr


def test_a_redis_that_cannot_be_used_is_refused_at_start(redis, tmp_path):
    wrong = redis.valkey.url.replace(PASSWORD, PASSWORD + "2")
    assert "password was refused" in refusal(redis.flags(redis_url=wrong), tmp_path)
    redis.valkey.kill()
    assert "Connection refused" in refusal(redis.flags(), tmp_path)


def test_a_p2pstore_that_cannot_be_used_is_refused_at_start(rdma, tmp_path, monkeypatch):
    unknown = rdma.flags(rdma_store_server=f"zmq://:{PASSWORD}@127.0.0.1:{free_port()}")
    assert 'refuses "rdma_store_server"' in refusal(unknown, tmp_path)
    monkeypatch.setenv("WAYBILL_PYTHON", str(tmp_path / "absent"))
    assert "set WAYBILL_PYTHON" in refusal(rdma.flags(), tmp_path)
