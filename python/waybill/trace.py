"""What every reader returns, and checks first."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Trace: TypeAlias = NDArray[np.int32]


class TraceError(ValueError):
    """A trace that is absent, damaged, or not that of this model or these tokens."""


@dataclass(frozen=True)
class RoutingShape:
    """What a reply leaves unsaid. The fields are named as in a store's metadata record."""

    num_layers: int
    moe_layers: Sequence[int]  # The number of each among all layers.
    num_experts: int
    top_k: int


def as_array(values: Any) -> NDArray[Any]:
    """Also takes a tensor, on any device and of any type."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.double() if values.is_floating_point() else values
    return np.asarray(values)


def checked(ids: NDArray[Any], shape: RoutingShape) -> Trace:
    """A copy of `ids`, if each of its cells holds distinct experts of that model."""
    expected = len(shape.moe_layers), shape.top_k
    if ids.dtype.kind not in "iu" or ids.shape[1:] != expected:
        raise TraceError(
            f"the trace is {ids.dtype} of shape {ids.shape}, but the model's are integers of "
            f"shape (rows, {expected[0]}, {expected[1]})"
        )
    ordered = np.sort(ids)
    bad = (ordered[..., 0] < 0) | (ordered[..., -1] >= shape.num_experts)
    bad |= (ordered[..., 1:] == ordered[..., :-1]).any(-1)
    if bad.any():
        row, layer = np.argwhere(bad)[0]
        raise TraceError(
            f"row {row} has {ids[row, layer].tolist()} in layer {shape.moe_layers[layer]}, which "
            f"are not distinct experts below {shape.num_experts}; is it another model's trace?"
        )
    return np.array(ids, np.int32, order="C")


def parse_npy(data: bytes) -> NDArray[Any]:
    try:
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise TraceError(f"the trace is not a whole .npy file: {error}") from error


def parse_raw(data: Any, dtype: str, shape: Sequence[int]) -> NDArray[Any]:
    try:
        return np.frombuffer(data, dtype).reshape(shape)
    except ValueError as error:
        raise TraceError(
            f"the trace's {len(data)} bytes are not {np.dtype(dtype)} of shape {tuple(shape)}"
        ) from error
