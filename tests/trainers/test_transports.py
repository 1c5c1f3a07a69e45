"""By every transport, updates to B and back to A leave a server as if it had started with them."""

import base64
import gc
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
import waybill
from harness import serve
from trainers import senders
from trainers.policies import behaviour, version
from waybill.sidecar import pickles
from waybill.sidecar.broadcasts import receive_from_prime_rl

FLAGS = ["--quantization", "w4afp8", "--speculative-config", '{"method": "mtp"}']
FLAGS += ["--enable-return-routed-experts", "--max-total-tokens", 4096, "--max-num-seqs", 4]
FLAGS += ["--max-num-batched-tokens", 128, "--threads", 1]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
LOOPBACK |= {"NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}


@pytest.fixture(scope="module", params=[1, 2], ids=["one_rank", "two_ranks"])
def server(request, device, policies):
    """It serves A, and has `fresh`: what a new server does with A, and with B."""
    flags = [*FLAGS, "--device", device]
    if request.param > 1:
        flags += ["--ep-size", request.param, "--rank-timeout", 180]
    # NCCL takes two processes on one GPU only if they claim to be on different hosts.
    host = {"NCCL_HOSTID": "server{rank}"}
    with mock.patch.dict(os.environ, LOOPBACK):
        with serve(policies[1].folder, *flags, env=host) as other:
            fresh_b = behaviour(other)
        with serve(policies[0].folder, *flags, env=host) as running:
            running.ranks, running.device = request.param, device
            running.fresh = behaviour(running), fresh_b
            assert all(a != b for a, b in zip(*running.fresh, strict=True))
            yield running
        assert running.process.returncode == 0, running.log


def on(device: str, tensors: dict) -> dict:
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def by_client(transport):
    @contextmanager
    def connect(server):
        def send(tensors, label):
            update = client.update_weights(
                on(server.device, tensors), version=label, transport=transport, bucket_bytes=1 << 20
            )
            assert (update.transport, update.tensors_not_sent) == (transport, [])

        with waybill.Client(server.url) as client:
            yield send

    return connect


def by_broadcast(backend):
    @contextmanager
    def connect(server):
        def send(tensors, label):
            with senders.paused_as_by_slime(server):
                for half, flattened in zip(senders.halves(tensors), [False, True], strict=True):
                    group.send(half, flattened=flattened, weight_version=label).raise_for_status()

        group = senders.SlimeGroup(server, server.ranks, backend)
        try:
            yield send
        finally:
            group.close()

    return connect


@contextmanager
def by_pickle(server):
    def post(serialize, **fields):
        # Each copy of a CUDA tensor's pickle has a count of its own, for one reader.
        entries = [serialize() for _ in range(server.ranks)]
        server.post("/update_weights_from_tensor", serialized_named_tensors=entries, **fields)

    def send(tensors, label):
        first, second = senders.halves(on(server.device, tensors))
        flat = senders.flatten(first.values())
        with senders.paused_as_by_slime(server):
            post(lambda: senders.pickled_bucket(first, flat), load_format="flattened_bucket")
            post(lambda: senders.pickled_pairs(second), weight_version=label)

    before = torch.cuda.memory_allocated() if server.device == "cuda" else 0
    yield send
    if server.device == "cuda":  # PyTorch keeps what it has shared until each reader lets go.
        gc.collect()  # A class of the sender's holds the bucket, and every class is in a cycle.
        torch.cuda.ipc_collect()
        assert torch.cuda.memory_allocated() <= before


@contextmanager
def by_prime_rl(server):
    def send(tensors, label):
        with senders.paused_as_by_prime_rl(server):
            with senders.while_posting(server, "/update_weights", weight_dir="unused") as reply:
                for message in senders.prime_rl_messages(tensors):
                    communicator.broadcast(message.cuda())
            assert reply.result().is_success, reply.result().text
        server.post("/update_weight_version", new_version=label)

    communicator = senders.prime_rl_communicator(server, server.ranks)
    try:
        yield send
    finally:
        communicator.close()


TRANSPORTS = {
    "shared_memory": by_client("shared_memory"),
    "bytes": by_client("bytes"),
    "gloo": by_broadcast("gloo"),
    "pickle": by_pickle,
    "gpu_ipc": by_client("cuda_ipc"),
    "gpu_nccl": by_broadcast("nccl"),
    "gpu_prime_rl": by_prime_rl,
}


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_updates_equal_a_fresh_start(server, policies, transport):
    if transport.startswith("gpu") and server.device != "cuda":
        pytest.skip("cuda: this transport needs a GPU")
    with TRANSPORTS[transport](server) as send:
        for which in 1, 0:
            send(policies[which].tensors, f"{transport}-{which}")
            assert behaviour(server) == server.fresh[which]
            assert version(server) == f"{transport}-{which}"


def test_updates_from_two_threads_do_not_mix(server, policies):
    def send(policy):
        return client.update_weights(policy.tensors, bucket_bytes=1 << 18).checksum

    with waybill.Client(server.url) as client, ThreadPoolExecutor(2) as pool:
        try:
            assert list(pool.map(send, policies)) == [fresh[0] for fresh in server.fresh]
        finally:
            send(policies[0])


def test_resuming_names_what_an_update_in_several_calls_lacked(server, policies):
    tensors = dict(policies[0].tensors)
    del tensors["model.norm.weight"]
    entries = [senders.pickled_pairs(tensors)]
    server.post("/pause_generation")
    server.post("/update_weights_from_tensor", serialized_named_tensors=entries)
    reply = server.post("/continue_generation")
    assert reply["tensors_not_sent"] == ["model.norm.weight"]
    assert reply["checksum"] == server.fresh[0][0]


@pytest.mark.parametrize("paused", [False, True])
def test_an_update_gives_up_its_staging_memory_when_the_cache_returns(server, policies, paused):
    entries, label = [senders.pickled_pairs(policies[0].tensors)], f"released-{paused}"
    if paused:
        server.post("/pause_generation")
    server.post("/release_memory_occupation")
    server.post("/resume_memory_occupation", tags=["weights"])
    server.post(
        "/update_weights_from_tensor", serialized_named_tensors=entries, weight_version=label
    )
    while_released = version(server)
    server.post("/resume_memory_occupation", tags=["kv_cache"])
    once_restored = version(server)
    server.post("/continue_generation")
    assert while_released != once_restored == label
    assert behaviour(server) == server.fresh[0]


@pytest.mark.parametrize(
    ("opening", "closing"),
    [
        ("/pause_generation", "/continue_generation"),
        ("/pause?mode=keep", "/resume"),
        ("/v1/pause", "/v1/resume"),
        ("/pause_generation", "/release_memory_occupation"),
        ("/sleep?tags=kv_cache", "/wake_up"),
    ],
)
def test_what_a_dead_sender_left_can_be_cancelled(server, policies, opening, closing):
    before = version(server)
    entries = [senders.pickled_pairs(senders.halves(policies[1].tensors)[0])]
    server.post(opening)
    server.post("/update_weights_from_tensor", serialized_named_tensors=entries, weight_version="x")
    server.post("/weights/cancel")
    server.http.post(closing, json={}).raise_for_status()
    if "release" in closing:
        server.post("/resume_memory_occupation")
        server.post("/continue_generation")
    assert (behaviour(server), version(server)) == (server.fresh[0], before)


@pytest.mark.parametrize("marked", [False, True])
def test_an_update_may_hold_any_few_tensors(server, policies, marked):
    name = "model.layers.0.mlp.up_proj.weight"
    for which in 1, 0:
        entries = [senders.pickled_pairs({name: policies[which].tensors[name]})]
        with senders.paused_as_by_slime(server):
            if marked:
                server.post("/begin_weight_update")
            server.post("/update_weights_from_tensor", serialized_named_tensors=entries)
            if marked:
                server.post("/end_weight_update")
        assert (behaviour(server) == server.fresh[0]) == (which == 0)
    assert marked or "if its sender died" in server.log


def test_a_refused_broadcast_is_drained_and_spoils_its_whole_update(server, policies):
    before = version(server)
    first, second = senders.halves(policies[1].tensors)
    group = senders.SlimeGroup(server, server.ranks, "gloo")
    with senders.paused_as_by_slime(server):
        assert group.send(first, weight_version="bad").is_success
        refusal = group.send({"model.norm.weight": torch.ones(3)} | dict([*second.items()][:3]))
    assert (refusal.status_code, "model.norm.weight" in refusal.text) == (400, True)
    assert (behaviour(server), version(server)) == (server.fresh[0], before)
    assert group.send(policies[0].tensors, weight_version="good").is_success
    assert (behaviour(server), version(server)) == (server.fresh[0], "good")
    group.close()


def test_a_refused_state_dict_leaves_the_weights_and_no_shared_memory(server, policies):
    before, files = version(server), set(Path("/dev/shm").glob("waybill-*"))
    tensors = on(server.device, policies[1].tensors | {"model.extra.weight": torch.ones(3)})
    with waybill.Client(server.url) as client, pytest.raises(waybill.ServerError, match="extra"):
        client.update_weights(tensors, bucket_bytes=1 << 20)
    assert (behaviour(server), version(server)) == (server.fresh[0], before)
    assert set(Path("/dev/shm").glob("waybill-*")) <= files


GROUP = {"master_address": "127.0.0.1", "rank_offset": 1, "world_size": 3, "backend": "gloo"}
BAD_CALLS = [
    ("/init_weights_update_group", GROUP, "`master_port`"),
    ("/init_weights_update_group", GROUP | {"master_port": "70000"}, "`master_port`"),
    ("/init_weights_update_group", GROUP | {"rank_offset": 3}, "`rank_offset`"),
    ("/init_weights_update_group", GROUP | {"backend": "mpi"}, "nccl or gloo"),
    ("/update_weights_from_distributed", {"group_name": "none"}, "no group 'none'"),
    ("/update_weights_from_tensor", {"serialized_named_tensors": ["", "", ""]}, "3 entries"),
    ("/update_weights_from_tensor", {"serialized_named_tensors": ["AAAA"]}, "damaged"),
    ("/init_broadcaster", {"quantize_in_weight_transfer": True}, "turn it off"),
    ("/init_broadcaster", {"session_id": "default"}, "NIXL"),
]


def test_bad_calls_name_their_fault(server):
    for path, body, cause in BAD_CALLS:
        response = server.http.post(path, json=body)
        assert (response.status_code, cause in response.text) == (400, True), response.text
    assert behaviour(server) == server.fresh[0]


@pytest.mark.parametrize("nested", [False, True])
def test_a_pickle_cannot_call_what_is_not_listed(server, tmp_path, nested):
    def call(function, *arguments):
        return type("Call", (), {"__reduce__": lambda _: (function, arguments)})()

    content = call(os.mkdir, str(tmp_path / "made"))
    if nested:
        content = call(torch.storage._load_from_bytes, pickle.dumps(content, protocol=2))
    entries = [base64.b64encode(pickle.dumps(content)).decode()]
    body = {"serialized_named_tensors": entries}
    assert server.http.post("/update_weights_from_tensor", json=body).status_code == 400
    assert not (tmp_path / "made").exists()


def test_prime_rl_messages_are_read_without_a_gpu(policies):
    unique_id = bytes(range(128))
    assert pickles.load(senders.pickled_nccl_id(unique_id)) == unique_id

    def broadcast(tensor):
        message = messages.pop(0)
        assert (tensor.dtype, tensor.shape) == (message.dtype, message.shape)
        tensor.copy_(message)

    messages = senders.prime_rl_messages(policies[1].tensors)
    buckets = receive_from_prime_rl(broadcast, torch.device("cpu"))
    received = dict(pair for bucket in buckets for pair in bucket)
    torch.testing.assert_close(received, policies[1].tensors, rtol=0, atol=0)
    assert not messages


def test_pickles_keep_strides_offsets_and_each_ranks_own_tensor():
    tensors = {"odd": torch.ones(3, dtype=torch.bfloat16), "wide": torch.arange(4.0)}
    bucket = senders.pickled_bucket(tensors, senders.flatten(tensors.values()))
    torch.testing.assert_close(dict(pickles.load_named_tensors(bucket, 0)), tensors)

    views = [torch.arange(12.0).view(3, 4)[rank:].T for rank in range(2)]
    path = "sglang.srt.model_executor.model_runner.LocalSerializedTensor"
    with senders.foreign(path, type("Local", (), {})) as local_class:
        local = local_class()
        local.values = [pickle.dumps(view) for view in views]
        text = base64.b64encode(pickle.dumps([("name", local)])).decode()
    torch.testing.assert_close(dict(pickles.load_named_tensors(text, 1)), {"name": views[1]})
