"""Memory that a server can read, and tensors packed into it for a weight update.

Tensors are copied into one buffer rather than shared where they are. The server then opens one
handle for each bucket, and it does not matter how the tensors are laid out or were allocated.
"""

import base64
import ctypes
import mmap
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeAlias

import torch
from torch import Tensor

Bucket: TypeAlias = list[tuple[str, Tensor]]

_ALIGNMENT = 256
_CUDA_OUT_OF_MEMORY = 2


@dataclass(frozen=True)
class Buffer:
    memory: Tensor  # Of bytes.
    address: dict[str, Any]  # How the server finds it.

    def pack(self, bucket: Bucket) -> dict[str, Any]:
        """Copies the tensors in, and returns the batch that describes them."""
        entries, offset = [], 0
        for name, tensor in bucket:
            place = self.memory[offset : offset + tensor.nbytes]
            place.view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())
            dtype, shape = str(tensor.dtype), list(tensor.shape)
            entries.append({"name": name, "dtype": dtype, "shape": shape, "offset": offset})
            offset += _aligned(tensor)
        if self.memory.is_cuda:
            torch.cuda.synchronize(self.memory.device)
        return {"buffers": [self.address], "tensors": entries}


Allocator: TypeAlias = Callable[[int], AbstractContextManager[Buffer]]


class Packer(ExitStack):
    """Packs bucket after bucket into one buffer, which grows as need be."""

    def __init__(self, allocate: Allocator) -> None:
        super().__init__()
        self._allocate = allocate
        self._buffer: Buffer | None = None

    def pack(self, bucket: Bucket) -> dict[str, Any]:
        """The batch is valid until the next call."""
        size = packed_size(bucket)
        if self._buffer is None or len(self._buffer.memory) < size:
            self._buffer = None
            self.close()
            self._buffer = self.enter_context(self._allocate(size))
        return self._buffer.pack(bucket)


def into_buckets(tensors: Iterable[tuple[str, Tensor]], limit: int) -> Iterator[Bucket]:
    """Runs of up to `limit` bytes. A larger tensor goes alone."""
    bucket: Bucket = []
    size = 0
    for name, tensor in tensors:
        if bucket and size + _aligned(tensor) > limit:
            yield bucket
            bucket, size = [], 0
        bucket.append((name, tensor))
        size += _aligned(tensor)
    if bucket:
        yield bucket


def packed_size(bucket: Bucket) -> int:
    return max(_ALIGNMENT, sum(_aligned(tensor) for _, tensor in bucket))


def _aligned(tensor: Tensor) -> int:
    return -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT


@contextmanager
def shared_memory(size: int) -> Iterator[Buffer]:
    path = Path("/dev/shm", f"waybill-{uuid.uuid4().hex}")
    file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        os.posix_fallocate(file, 0, size)  # A full /dev/shm then raises, rather than sends SIGBUS.
        memory = torch.frombuffer(mmap.mmap(file, size), dtype=torch.uint8)
        yield Buffer(memory, {"shared_memory": path.name})
    finally:
        os.close(file)
        path.unlink()


@contextmanager
def cuda_memory(device: torch.device, size: int) -> Iterator[Buffer]:
    """From the driver, because PyTorch's expandable segments have no IPC handle."""
    driver = ctypes.CDLL("libcuda.so.1")
    pointer, handle = ctypes.c_uint64(), ctypes.create_string_buffer(64)
    with _context_of(device):
        status = driver.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(size))
        if status == _CUDA_OUT_OF_MEMORY:
            torch.cuda.empty_cache()
            status = driver.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(size))
    if status != 0:
        raise OSError(f"cannot allocate a bucket of {size} bytes on {device}: CUDA error {status}")
    try:
        with _context_of(device):
            if status := driver.cuIpcGetMemHandle(handle, pointer):
                raise OSError(f"cannot share the memory of {device}: CUDA error {status}")
            array = {"shape": (size,), "typestr": "|u1", "data": (pointer.value, False)}
            owner = SimpleNamespace(__cuda_array_interface__=array | {"version": 2})
            memory = torch.as_tensor(owner, device=device)
        yield Buffer(memory, {"cuda_ipc": base64.b64encode(handle.raw).decode()})
    finally:
        with _context_of(device):
            driver.cuMemFree_v2(pointer)


@contextmanager
def _context_of(device: torch.device) -> Iterator[None]:
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # Also binds the device's context to a thread that has none.
        yield
