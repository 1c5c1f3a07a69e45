"""A bare NCCL communicator, which is what vLLM's are, rather than a PyTorch process group."""

import ctypes

import torch
from torch import Tensor

from waybill.sidecar.channel import SidecarError

_UINT8, _FLOAT32, _SUM = 1, 7, 0


class _UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_byte * 128),)


class Communicator:
    def __init__(self, unique_id: bytes, rank: int, size: int, device: torch.device) -> None:
        """Returns once all ranks have joined."""
        self._nccl = ctypes.CDLL("libnccl.so.2")  # PyTorch has loaded it.
        self._nccl.ncclGetErrorString.restype = ctypes.c_char_p
        self._handle = ctypes.c_void_p()
        self._device = device
        greeting = torch.zeros(1, device=device)
        identity = _UniqueId.from_buffer_copy(unique_id)
        self._call("ncclCommInitRank", ctypes.byref(self._handle), size, identity, rank)
        self._in_place("ncclAllReduce", greeting, _FLOAT32, _SUM)  # vLLM waits for this warm-up.

    def broadcast(self, tensor: Tensor) -> None:
        """From rank 0. NCCL broadcasts bytes, whichever type the sender names."""
        self._in_place("ncclBroadcast", tensor.view(torch.uint8), _UINT8, 0)

    def close(self) -> None:
        self._call("ncclCommAbort", self._handle)

    def _in_place(self, function: str, tensor: Tensor, *settings: int) -> None:
        data, count = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.numel())
        stream = ctypes.c_void_p(torch.cuda.current_stream(self._device).cuda_stream)
        self._call(function, data, data, count, *settings, self._handle, stream)

    def _call(self, function: str, *arguments: object) -> None:
        with torch.cuda.device(self._device):
            if status := getattr(self._nccl, function)(*arguments):
                cause = self._nccl.ncclGetErrorString(status).decode()
                raise SidecarError(f"{function} failed: {cause}; NCCL_DEBUG=WARN tells more")
            torch.cuda.synchronize()
