"""The trainer's side of waybill: run a server, roll out, replay the routes, and push weights.

A trace is an int32 array of [rows, MoE layers, top-k]. Row t holds the experts that token t went
to, and a rollout's last token has no row. Importing this package needs only NumPy.
"""

from waybill.client import AsyncClient, Client, Rollout, WeightSpan, WeightUpdate
from waybill.comparison import Mismatch, find_mismatch, overlap
from waybill.forcing import Replay, replay, routing_shape
from waybill.replies import trace_from_reply
from waybill.server import Server, ServerError, serve
from waybill.stores import LocalStore, P2PStore, RedisStore, TraceStore
from waybill.trace import RoutingShape, Trace, TraceError

__all__ = [
    "AsyncClient",
    "Client",
    "LocalStore",
    "Mismatch",
    "P2PStore",
    "RedisStore",
    "Replay",
    "Rollout",
    "RoutingShape",
    "Server",
    "ServerError",
    "Trace",
    "TraceError",
    "TraceStore",
    "WeightSpan",
    "WeightUpdate",
    "find_mismatch",
    "overlap",
    "replay",
    "routing_shape",
    "serve",
    "trace_from_reply",
]
