"""Traces in the replies of SGLang, vLLM, prime-rl and FastDeploy."""

import base64
import binascii
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from waybill.trace import RoutingShape, Trace, TraceError, checked, parse_npy, parse_raw

_FIELD = "routed_experts"


def trace_from_reply(reply: Any, shape: RoutingShape, choice: int = 0) -> Trace:
    """The rows that a reply holds for one choice, whichever route and form it came in.

    `reply` is parsed JSON or an object of the `openai` client. Of a stream, pass the event that
    has the trace.
    """
    if hasattr(reply, "model_dump"):
        reply = reply.model_dump()
    if isinstance(reply, list) and 0 <= choice < len(reply):  # From /generate, for several.
        reply, choice = reply[choice], 0
    value, fastdeploy = _find(reply, choice) if isinstance(reply, Mapping) else (None, False)
    if value is None:
        raise TraceError(
            f"the reply has no trace for choice {choice}; serve with "
            "--enable-return-routed-experts, and set return_routed_experts in the request"
        )
    if fastdeploy:
        cells = (-1, len(shape.moe_layers), shape.top_k)
        return checked(parse_raw(_from_base64(value), "<i8", cells), shape)
    every_layer = _decode(value, shape)
    if every_layer.shape[1:] != (shape.num_layers, shape.top_k):
        raise TraceError(
            f"the trace has the shape {every_layer.shape}, but the model has {shape.num_layers} "
            f"layers and takes {shape.top_k} experts"
        )
    return checked(every_layer[:, list(shape.moe_layers)], shape)


def _find(reply: Mapping[str, Any], choice: int) -> tuple[Any, bool]:
    """The encoded trace, and whether it is FastDeploy's, which only its place tells."""
    own: Mapping[str, Any] = next((c for c in reply.get("choices", ()) if c["index"] == choice), {})
    places = [(own, _FIELD in reply), (own.get("meta_info"), False)]
    if choice == 0:
        places += [(reply, True), (reply.get("sglext"), False), (reply.get("meta_info"), False)]
    for place, fastdeploy in places:
        if place and place.get(_FIELD) is not None:
            return place[_FIELD], fastdeploy
    return None, False


def _decode(value: Any, shape: RoutingShape) -> NDArray[Any]:
    if isinstance(value, Mapping):
        dtype = "<u2" if value.get("dtype") == "uint16" else "u1"
        return parse_raw(_from_base64(value["data"]), dtype, value["shape"])
    data = _from_base64(value)
    if data.startswith(np.lib.format.MAGIC_PREFIX):  # As an int32, it is far too large for an id.
        return parse_npy(data)
    return parse_raw(data, "<i4", (-1, shape.num_layers, shape.top_k))


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except (binascii.Error, TypeError) as error:
        raise TraceError(f"{_FIELD} is not base64: {error}") from error
