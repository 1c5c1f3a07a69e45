"""What every pytest file shares. Importing it loads neither PyTorch, `openai` nor Paddle."""

from harness.locations import EMBEDDED_MODEL, ROOT, hub_model, program, shared_data
from harness.server import Server, serve
from harness.traces import read_trace, replay_flags

__all__ = [
    "EMBEDDED_MODEL",
    "ROOT",
    "Server",
    "hub_model",
    "program",
    "read_trace",
    "replay_flags",
    "serve",
    "shared_data",
]
