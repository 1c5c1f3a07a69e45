"""Takes weights in the forms that only PyTorch can read, and hands them to one rank in batches.

A request's payload is the body of the HTTP call, and its fields tell which rank this is. After a
reply that is a batch the server calls `next`, until a reply is empty.
"""

import json
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch

from waybill.buffers import Bucket, Buffer, Packer, cuda_memory, into_buckets, packed_size
from waybill.sidecar import pickles
from waybill.sidecar.broadcasts import Layout, SglangGroup, join_prime_rl, receive_from_prime_rl
from waybill.sidecar.channel import Frame, SidecarError, serve
from waybill.sidecar.nccl import Communicator

_BUCKET_BYTES = 512 << 20
_DEFAULT_GROUP = "weight_update_group"
_T = TypeVar("_T")


class Call:
    def __init__(self, request: Frame) -> None:
        self.rank: int = request.fields["rank"]
        self.ranks: int = request.fields["ranks"]
        self.device = torch.device(request.fields["device"])
        self._body = json.loads(request.payload or b"{}")
        if self.device.type == "cuda":
            if not (gpus := torch.cuda.device_count()):
                raise SidecarError(
                    "the sidecar's PyTorch sees no GPU; set WAYBILL_PYTHON to the trainer's"
                )
            # As in the server, ranks share GPUs if there are too few.
            self.device = torch.device("cuda", self.device.index % gpus)
            torch.cuda.set_device(self.device)

    def field(self, name: str, kind: type[_T], default: _T | None = None) -> _T:
        value = default if self._body.get(name) is None else self._body[name]
        if kind is int and isinstance(value, str) and value.isdecimal():  # As AReaL sends a port.
            value = int(value)
        if not isinstance(value, kind):
            raise SidecarError(f"`{name}` must be of type {kind.__name__}, not {value!r:.80}")
        return value

    def address(self, host: str, port: str) -> tuple[str, int]:
        if not 0 < self.field(port, int) < 1 << 16:
            raise SidecarError(f"`{port}` must be from 1 to 65535")
        return self.field(host, str).strip("[]"), self.field(port, int)

    def place(self, offset: int, size: int) -> int:
        """This rank's number in a group of `size`, where the server's first has `offset`."""
        if not 1 <= offset <= size - self.ranks:
            raise SidecarError(
                f"the server's {self.ranks} rank(s) do not fit from rank {offset} of a group of "
                f"{size}, whose rank 0 is the trainer; check `rank_offset` and the world size"
            )
        return offset + self.rank

    def require_gpu(self, remedy: str) -> None:
        if self.device.type != "cuda":
            raise SidecarError(f"NCCL needs a GPU, but the server runs on the CPU; {remedy}")


class Receiver:
    def __init__(self) -> None:
        self._groups: dict[str, SglangGroup] = {}
        self._broadcaster: Communicator | None = None
        self._frames: Iterator[Frame] = iter(())

    def init_group(self, request: Frame) -> None:
        call = Call(request)
        name = call.field("group_name", str, _DEFAULT_GROUP)
        backend = call.field("backend", str, "nccl")
        if backend not in ("nccl", "gloo"):
            raise SidecarError(f"`backend` is {backend!r}; use nccl or gloo")
        if backend == "nccl":
            call.require_gpu("use gloo, or update from disk")
        size = call.field("world_size", int)
        rank = call.place(call.field("rank_offset", int), size)
        address = call.address("master_address", "master_port")
        device = call.device if backend == "nccl" else torch.device("cpu")
        self._leave(name)  # A trainer that has restarted did not say goodbye.
        self._groups[name] = SglangGroup(name, address, rank, size, backend, device)

    def destroy_group(self, request: Frame) -> None:
        self._leave(Call(request).field("group_name", str, _DEFAULT_GROUP))

    def from_distributed(self, request: Frame) -> Frame | None:
        call = Call(request)
        name = call.field("group_name", str, _DEFAULT_GROUP)
        if name not in self._groups:
            raise SidecarError(f"there is no group {name!r}; call /init_weights_update_group first")
        group = self._groups[name]
        flattened = call.field("load_format", str, "") == "flattened_bucket"
        tensors = (group.receive_flattened if flattened else group.receive)(_layouts(call))
        return self._start(into_buckets(tensors, _BUCKET_BYTES), group.device)

    def from_tensor(self, request: Frame) -> Frame | None:
        call = Call(request)
        entries = call.field("serialized_named_tensors", list)
        if len(entries) not in (1, call.ranks):
            raise SidecarError(
                f"`serialized_named_tensors` has {len(entries)} entries; send one for each of the "
                f"server's {call.ranks} rank(s), or one for all"
            )
        tensors = pickles.load_named_tensors(entries[call.rank % len(entries)], call.rank)
        return self._start(into_buckets(tensors, _BUCKET_BYTES), call.device)

    def init_broadcaster(self, request: Frame) -> None:
        call = Call(request)
        if call.field("quantize_in_weight_transfer", bool, False):
            raise SidecarError(
                "`quantize_in_weight_transfer` sends vLLM's own layouts; turn it off, and let "
                "the server's --quantization do the work"
            )
        if call.field("session_id", str, ""):
            raise SidecarError("NIXL is not supported; set weight_broadcast.type to nccl")
        call.require_gpu("set weight_broadcast.type to filesystem")
        size = 1 + call.field("inference_world_size", int)
        rank = call.place(1 + call.field("rank_offset", int), size)
        address, timeout = call.address("host", "port"), call.field("timeout", int, 1200)
        if previous := self._broadcaster:
            self._broadcaster = None
            previous.close()
        self._broadcaster = join_prime_rl(address, rank, size, call.device, timeout)

    def from_broadcaster(self, request: Frame) -> Frame | None:
        if self._broadcaster is None:
            raise SidecarError("there is no broadcaster; call /init_broadcaster first")
        device = Call(request).device
        return self._start(receive_from_prime_rl(self._broadcaster.broadcast, device), device)

    def next(self, request: Frame | None = None) -> Frame | None:
        return next(self._frames, None)

    def _start(self, buckets: Iterable[Bucket], device: torch.device) -> Frame | None:
        self._frames = (_on_gpu if device.type == "cuda" else _in_payloads)(buckets, device)
        return self.next()

    def _leave(self, name: str) -> None:
        if group := self._groups.pop(name, None):
            group.close()


def _layouts(call: Call) -> list[Layout]:
    """All checked before the first broadcast."""
    lists: list[list[Any]] = [call.field(name, list) for name in ("names", "dtypes", "shapes")]
    if len(set(map(len, lists))) != 1:
        raise SidecarError("`names`, `dtypes` and `shapes` must be equally long")
    layouts: list[Layout] = []
    for name, dtype, shape in zip(*lists, strict=True):
        known = pickles.DTYPES.get(str(dtype).removeprefix("torch."))
        if known is None:
            raise SidecarError(f"{name} has the type {dtype!r}; use one such as bfloat16")
        if not isinstance(shape, list) or not all(type(n) is int and n >= 0 for n in shape):
            raise SidecarError(f"{name} has the shape {shape!r}; send a list of sizes")
        layouts.append((name, known, shape))
    return layouts


def _in_payloads(buckets: Iterable[Bucket], _: torch.device) -> Iterator[Frame]:
    for bucket in buckets:
        payload = bytearray(packed_size(bucket))
        buffer = Buffer(torch.frombuffer(payload, dtype=torch.uint8), {"payload": True})
        yield Frame(buffer.pack(bucket), payload)


def _on_gpu(buckets: Iterable[Bucket], device: torch.device) -> Iterator[Frame]:
    with Packer(partial(cuda_memory, device)) as packer:
        yield from (Frame(packer.pack(bucket)) for bucket in buckets)
    torch.cuda.empty_cache()  # A trainer on this GPU needs the memory between updates.


def main() -> None:
    receiver = Receiver()
    calls = ["init_group", "destroy_group", "from_distributed", "from_tensor"]
    calls += ["init_broadcaster", "from_broadcaster", "next"]
    serve({name: getattr(receiver, name) for name in calls})


if __name__ == "__main__":
    main()
