"""The receiving ends of the two ways in which trainers broadcast weights."""

import math
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, TCPStore
from torch.distributed import distributed_c10d

from waybill.buffers import Bucket
from waybill.sidecar import pickles
from waybill.sidecar.nccl import Communicator

Layout = tuple[str, torch.dtype, Sequence[int]]  # A tensor's name, type and shape.

_PATIENCE = timedelta(minutes=10)


class SglangGroup:
    """A process group beside the trainer's default one. Rank 0 hosts its store, and sends."""

    def __init__(
        self,
        name: str,
        address: tuple[str, int],
        rank: int,
        size: int,
        backend: str,
        device: torch.device,
    ) -> None:
        self.device = device
        store = TCPStore(*address, size, timeout=_PATIENCE)
        # Trainers use this private function too, and only it knows the keys under which ranks meet.
        create: Any = distributed_c10d._new_process_group_helper
        store_of_group = PrefixStore(name, store)
        self._group, _ = create(
            size, rank, [], dist.Backend(backend), store_of_group, name, timeout=_PATIENCE
        )
        distributed_c10d._world.pg_group_ranks[self._group] = {i: i for i in range(size)}

    def receive(self, layouts: Sequence[Layout]) -> Iterator[tuple[str, Tensor]]:
        for name, dtype, shape in layouts:
            yield name, self._next(dtype, shape)

    def receive_flattened(self, layouts: Sequence[Layout]) -> Iterator[tuple[str, Tensor]]:
        sizes = [math.prod(shape) * dtype.itemsize for _, dtype, shape in layouts]
        parts = self._next(torch.uint8, [sum(sizes)]).split(sizes)
        for (name, dtype, shape), part in zip(layouts, parts, strict=True):
            yield name, pickles.view_bytes(part, dtype, shape)

    def close(self) -> None:
        dist.destroy_process_group(self._group)

    def _next(self, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self.device)
        self._group.broadcast([tensor], dist.BroadcastOptions()).wait()
        return tensor


def join_prime_rl(
    address: tuple[str, int], rank: int, size: int, device: torch.device, timeout: float
) -> Communicator:
    store = TCPStore(*address, size, timeout=timedelta(seconds=timeout))
    return Communicator(pickles.load(store.get("broadcast_from/0/0")), rank, size, device)


def receive_from_prime_rl(
    broadcast: Callable[[Tensor], None], device: torch.device
) -> Iterator[Bucket]:
    """A count of layers, and then for each a pickled index and a flat tensor of each type."""

    def receive(count: int, dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(count, dtype=dtype, device=device)
        broadcast(tensor)
        return tensor

    for _ in range(int(receive(1, torch.int64))):
        index = receive(int(receive(1, torch.int64)), torch.uint8)
        for dtype, entries in pickles.load(index.cpu().numpy().tobytes()).items():
            counts = [count for _, _, count in entries]
            parts = receive(sum(counts), dtype).split(counts)
            yield [(e[0], part.view(e[1])) for e, part in zip(entries, parts, strict=True)]
