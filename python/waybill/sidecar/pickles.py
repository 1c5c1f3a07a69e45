"""Reads the pickles that trainers send. Each global in one is a stand-in of ours, or refused."""

import base64
import io
import pickle
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor

from waybill.sidecar.channel import SidecarError

DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}


def load(data: bytes) -> Any:
    try:
        return _Unpickler(io.BytesIO(data)).load()
    except (pickle.UnpicklingError, EOFError) as error:
        raise SidecarError(f"the trainer's pickle is damaged: {error}") from error


def load_named_tensors(text: str, rank: int) -> list[tuple[str, Tensor]]:
    """One entry of SGLang's `serialized_named_tensors`: pairs, or a `flattened_bucket`."""
    content = load(base64.b64decode(text, validate=True))
    if isinstance(content, Mapping):
        flat = content["flattened_tensor"]
        return [
            (part.name, view_bytes(flat[part.start_idx : part.end_idx], part.dtype, part.shape))
            for part in content["metadata"]
        ]
    # verl nests a pickle for each rank in place of the tensor.
    return [
        (name, load(value.values[rank]) if isinstance(value, _Record) else value)
        for name, value in content
    ]


def view_bytes(data: Tensor, dtype: torch.dtype, shape: Any) -> Tensor:
    """A bucket has no padding, so a wide type can follow a narrow one out of line."""
    if data.storage_offset() % dtype.itemsize:
        data = data.clone()
    return data.view(dtype).view(shape)


class _Record:
    """In place of a dataclass."""

    values: list[bytes]


def _open_cuda_tensor(*arguments: Any) -> Tensor:
    _, size, stride, offset, _, dtype, device, *sharing = arguments
    if isinstance(device, str):  # SGLang names a GPU by its UUID.
        visible = range(torch.cuda.device_count())
        uuids = [str(torch.cuda.get_device_properties(index).uuid) for index in visible]
        if device not in uuids:
            raise SidecarError(
                f"the tensors are on the GPU {device}, which the server cannot see; run both on "
                "one host, and list it in the server's CUDA_VISIBLE_DEVICES"
            )
        device = uuids.index(device)
    storage = torch.storage.TypedStorage
    tensor: Tensor = rebuild_cuda_tensor(
        Tensor, size, stride, offset, storage, dtype, device, *sharing
    )
    return tensor


def _view_storage(storage: Any, offset: int, size: Any, stride: Any, *_: object) -> Tensor:
    return torch.empty(0, dtype=storage.dtype).set_(storage).as_strided(size, stride, offset)


def _load_storage(data: bytes) -> Any:
    """PyTorch's own function for this would unpickle anything."""
    if torch.__version__ < "2.6":  # Until then `weights_only` could be evaded (CVE-2025-32434).
        raise SidecarError("pickled CPU tensors need PyTorch 2.6 or later in the sidecar")
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


_GLOBALS: dict[str, Any] = {
    **{f"torch.{name}": dtype for name, dtype in DTYPES.items()},
    "torch.Size": tuple,
    "collections.OrderedDict": dict,
    # A tensor on a GPU, by its IPC handle. The classes that it names play no part.
    "torch.multiprocessing.reductions.rebuild_cuda_tensor": _open_cuda_tensor,
    "sglang._rebuild_cuda_tensor_modified": _open_cuda_tensor,
    "torch.Tensor": None,
    "torch.nn.parameter.Parameter": None,
    "torch.storage.TypedStorage": None,
    # A tensor with its bytes.
    "torch._utils._rebuild_tensor_v2": _view_storage,
    "torch.storage._load_from_bytes": _load_storage,
    # SGLang's containers.
    "sglang.FlattenedTensorMetadata": _Record,
    "sglang.LocalSerializedTensor": _Record,
    # vLLM's NCCL id, a ctypes structure, of which only the bytes count.
    "_ctypes._unpickle": lambda _, state: state[1],
    "vllm.ncclUniqueId": None,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        package = module.partition(".")[0]  # These two move their classes between releases.
        key = f"{package if package in ('sglang', 'vllm') else module}.{name}"
        if key not in _GLOBALS:
            raise SidecarError(
                f"the pickle names {module}.{name}, which is not allowed; send CUDA tensors by "
                "their IPC handles, or others with pickle.dumps"
            )
        return _GLOBALS[key]
