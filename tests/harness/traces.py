"""Turns on the local trace store and reads what it holds."""

import json
from pathlib import Path
from typing import Any

from waybill import LocalStore, Trace


def replay_flags(store: Path, **options: Any) -> list[str]:
    """Flags that store unpadded traces under `store`, unless `options` say otherwise."""
    config = {"enable_routing_replay": True, "local_store_dir": str(store), "pad_to_max_len": False}
    return ["--routing-replay-config", json.dumps(config | options)]


def read_trace(store: Path, key: str) -> Trace:
    """There is no need to wait: a request's last reply means that its trace is stored."""
    return LocalStore(store).read(key)
