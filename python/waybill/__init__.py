"""The trainer's side of waybill: read a routing trace, replay it, and find where a run parts.

A trace is an int32 array of [rows, MoE layers, top-k]. Row t holds the experts that token t went
to, and a rollout's last token has no row. Importing this package needs only NumPy.
"""

from waybill.comparison import Mismatch, find_mismatch, overlap
from waybill.forcing import Replay, replay, routing_shape
from waybill.replies import trace_from_reply
from waybill.stores import LocalStore, P2PStore, RedisStore, TraceStore
from waybill.trace import RoutingShape, Trace, TraceError

__all__ = [
    "LocalStore",
    "Mismatch",
    "P2PStore",
    "RedisStore",
    "Replay",
    "RoutingShape",
    "Trace",
    "TraceError",
    "TraceStore",
    "find_mismatch",
    "overlap",
    "replay",
    "routing_shape",
    "trace_from_reply",
]
