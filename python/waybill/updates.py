"""Sends a model's tensors to a server, by the fastest way that reaches it."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from waybill.buffers import Bucket, Packer, cuda_memory, into_buckets, shared_memory
from waybill.server import ServerError

TRANSPORTS = ("cuda_ipc", "shared_memory", "bytes")
_PIECE_BYTES = 64 << 20  # Well below the server's limit on a body.

Post = Callable[..., Any]  # Takes a path, and the arguments of httpx's `post`.


def send_update(
    post: Post,
    tensors: Iterable[tuple[str, Tensor]],
    version: str | None,
    transport: str | None,
    bucket_bytes: int,
) -> tuple[str, Any]:
    """Returns the transport that was used, and the reply to the commit."""
    buckets = into_buckets(tensors, bucket_bytes)
    first = next(buckets, None)
    if first is None:
        raise ValueError("there are no tensors to send; pass the model's state_dict()")
    device = first[0][1].device
    usable = TRANSPORTS if device.type == "cuda" else TRANSPORTS[1:]
    if transport not in (None, *usable):
        raise ValueError(f"transport is {transport!r}, but tensors on {device} take {usable}")
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # The optimizer may have run on another stream.

    def send_by(transport: str, is_last_resort: bool) -> bool:
        with ExitStack() as stack:
            put = _open(transport, device, post, stack)
            post("/weights/begin")
            # Only a trial tells whether the server shares this host and can reach this GPU.
            try:
                put(first)
            except (ServerError, OSError):
                if is_last_resort:
                    raise
                return False
            first.clear()  # Tensors that were gathered for this call need not pile up.
            for bucket in buckets:
                put(bucket)
        return True

    candidates = (transport,) if transport else usable
    try:
        used = next(one for one in candidates if send_by(one, one == candidates[-1]))
        return used, post("/weights/commit", json={"weight_version": version})
    except BaseException:
        with suppress(ServerError):
            post("/weights/cancel")
        raise


def _open(
    transport: str, device: torch.device, post: Post, stack: ExitStack
) -> Callable[[Bucket], object]:
    if transport == "bytes":
        return partial(_upload, post)
    allocate = partial(cuda_memory, device) if transport == "cuda_ipc" else shared_memory
    packer = stack.enter_context(Packer(allocate))
    return lambda bucket: post("/weights/put", json=packer.pack(bucket))


def _upload(post: Post, bucket: Bucket) -> None:
    # Copies, because safetensors refuses tensors that share memory, as a tied head does.
    file = safetensors.torch.save(
        {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in bucket}
    )
    for start in range(0, len(file), _PIECE_BYTES):
        end = start + _PIECE_BYTES
        more = {"more": "true"} if end < len(file) else {}
        post("/weights/upload", content=file[start:end], params=more)
