"""The trainers' ends of each transport: their calls, in their order, with their fields."""

import base64
import ctypes
import pickle
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from multiprocessing.reduction import ForkingPickler
from types import ModuleType
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.multiprocessing.reductions import reduce_tensor
from waybill.sidecar.nccl import Communicator

PATIENCE = timedelta(seconds=180)


def halves(tensors: dict) -> list[dict]:
    """Two buckets, which part the tensors that the server fuses."""
    items = sorted(tensors.items())
    return [dict(items[::2]), dict(items[1::2])]


@contextmanager
def while_posting(server, path: str, **body):
    """A call that is answered only once the block has played the trainer's part."""
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.http.post, path, json=body)
        yield reply


@contextmanager
def paused_as_by_slime(server):
    server.post("/pause_generation")
    server.http.get("/flush_cache").raise_for_status()
    try:
        yield
    finally:
        server.http.post("/continue_generation", json={})


@contextmanager
def paused_as_by_prime_rl(server):
    server.http.post("/pause", params={"mode": "keep", "clear_cache": "false"}).raise_for_status()
    try:
        yield
    finally:
        server.http.post("/resume").raise_for_status()


def loopback_store(size: int, **options) -> dist.TCPStore:
    listener = socket.create_server(("127.0.0.1", 0))
    address = listener.getsockname()
    options |= {"wait_for_workers": False, "master_listen_fd": listener.detach()}
    return dist.TCPStore(*address, size, is_master=True, timeout=PATIENCE, **options)


@contextmanager
def foreign(path: str, value):
    """Lets `pickle` name `value` as it would in a package that is not installed."""
    module, _, name = path.rpartition(".")
    value.__module__, value.__name__, value.__qualname__ = module, name, name
    parents = [module.rsplit(".", cuts)[0] for cuts in range(module.count(".") + 1)]
    with mock.patch.dict(sys.modules, {parent: ModuleType(parent) for parent in parents}):
        setattr(sys.modules[module], name, value)
        yield value


class SlimeGroup:
    NAME = "slime-pp_0"

    def __init__(self, server, ranks: int, backend: str):
        self.server, self.device = server, "cuda" if backend == "nccl" else "cpu"
        store = loopback_store(ranks + 1)
        body = {"master_address": "127.0.0.1", "master_port": store.port, "backend": backend}
        body |= {"rank_offset": 1, "world_size": ranks + 1, "group_name": self.NAME}
        with while_posting(server, "/init_weights_update_group", **body) as reply:
            store = dist.PrefixStore(self.NAME, store)
            self.group, _ = distributed_c10d._new_process_group_helper(
                ranks + 1, 0, [], dist.Backend(backend), store, self.NAME, timeout=PATIENCE
            )
        distributed_c10d._world.pg_group_ranks[self.group] = {i: i for i in range(ranks + 1)}
        assert reply.result().is_success, reply.result().text

    def send(self, tensors: dict, *, flattened=False, **fields):
        values = [tensor.to(self.device) for tensor in tensors.values()]
        fields |= {
            "names": list(tensors),
            "dtypes": [str(value.dtype).removeprefix("torch.") for value in values],
            "shapes": [value.shape for value in values],
            "group_name": self.NAME,
            "flush_cache": False,
        }
        if flattened:
            fields["load_format"], values = "flattened_bucket", [flatten(values)]
        with while_posting(self.server, "/update_weights_from_distributed", **fields) as reply:
            for work in [dist.broadcast(value, 0, self.group, async_op=True) for value in values]:
                work.wait()
        return reply.result()

    def close(self):
        path = "/destroy_weights_update_group"
        with while_posting(self.server, path, group_name=self.NAME) as reply:
            dist.destroy_process_group(self.group)
        assert reply.result().is_success, reply.result().text


def flatten(values) -> torch.Tensor:
    return torch.cat([value.flatten().view(torch.uint8) for value in values])


def pickled_bucket(tensors: dict, flat: torch.Tensor) -> str:
    """SGLang's `flattened_bucket`: on a GPU, by an IPC handle and the device's UUID."""
    path = "sglang.srt.weight_sync.tensor_bucket.FlattenedTensorMetadata"
    with foreign(path, type("Part", (), {})) as part_class:
        parts, start = [], 0
        for name, tensor in tensors.items():
            parts.append(part := part_class())
            part.name, part.shape, part.dtype = name, tensor.shape, tensor.dtype
            part.start_idx, part.end_idx, part.numel = start, start + tensor.nbytes, tensor.nbytes
            start += tensor.nbytes
        with foreign("sglang.srt.utils.patch_torch._rebuild_cuda_tensor_modified", lambda: 0) as f:

            class Shared:
                def __reduce__(self):
                    _, arguments = reduce_tensor(flat)
                    uuid = str(torch.cuda.get_device_properties(flat.device).uuid)
                    return f, (*arguments[:6], uuid, *arguments[7:])

            content = {"flattened_tensor": Shared() if flat.is_cuda else flat, "metadata": parts}
            return base64.b64encode(pickle.dumps(content)).decode()


def pickled_pairs(tensors: dict) -> str:
    dumps = ForkingPickler.dumps if next(iter(tensors.values())).is_cuda else pickle.dumps
    return base64.b64encode(dumps(list(tensors.items()))).decode()


def pickled_nccl_id(unique_id: bytes) -> bytes:
    fields = {"_fields_": [("internal", ctypes.c_byte * 128)]}
    path = "vllm.distributed.device_communicators.pynccl_wrapper.ncclUniqueId"
    with foreign(path, type("Id", (ctypes.Structure,), fields)) as structure:
        return pickle.dumps(structure.from_buffer_copy(unique_id))


def prime_rl_messages(tensors: dict) -> list[torch.Tensor]:
    """What prime-rl broadcasts for one update, in order."""
    layers = [*halves(tensors), {}]
    messages = [torch.tensor([len(layers)])]
    for layer in layers:
        index = {}
        for name, tensor in layer.items():
            index.setdefault(tensor.dtype, []).append((name, tensor.shape, tensor.numel()))
        pickled = torch.tensor(list(pickle.dumps(index)), dtype=torch.uint8)
        messages += [torch.tensor([len(pickled)]), pickled]
        messages += [torch.cat([layer[e[0]].flatten() for e in group]) for group in index.values()]
    return messages


def prime_rl_communicator(server, ranks: int) -> Communicator:
    store = loopback_store(ranks + 1, use_libuv=False)
    unique_id = torch.cuda.nccl.unique_id()
    store.set("broadcast_from/0/0", pickled_nccl_id(unique_id))
    body = {"host": "127.0.0.1", "port": store.port, "rank_offset": 0, "timeout": 180}
    body |= {"inference_world_size": ranks, "quantize_in_weight_transfer": False}
    with while_posting(server, "/init_broadcaster", **body) as reply:
        communicator = Communicator(unique_id, 0, ranks + 1, torch.device("cuda", 0))
    assert reply.result().is_success, reply.result().text
    return communicator
