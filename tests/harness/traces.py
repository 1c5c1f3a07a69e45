"""Turns on the local trace store and reads what it holds."""

import json
import pickle
from pathlib import Path
from typing import Any

import numpy as np


def replay_flags(store: Path, **options: Any) -> list[str]:
    """Flags that store unpadded traces under `store`, unless `options` say otherwise."""
    config = {"enable_routing_replay": True, "local_store_dir": str(store), "pad_to_max_len": False}
    return ["--routing-replay-config", json.dumps(config | options)]


def read_trace(store: Path, rollout_id: str) -> np.ndarray:
    """A stored trace of either layout as [rows, MoE layers, top-k], without its padding.

    There is no need to wait: a request's last reply means that its trace is stored.
    """
    folder = store / rollout_id
    fused = folder / f"{rollout_id}.pdtensor"
    if fused.exists():
        layers = _load(fused)
    else:
        count = len(list(folder.iterdir()))
        layers = np.stack([_load(folder / f"layer_{i}.pdtensor") for i in range(count)])
    fill = -1 if layers.dtype.kind == "i" else np.iinfo(layers.dtype).max
    rows = layers.transpose(1, 0, 2).astype(np.int64)
    length = int((rows != fill).any(axis=(1, 2)).sum())
    assert (rows[:length] != fill).all(), f"{folder} has padding among its rows"
    return rows[:length]


def _load(path: Path) -> np.ndarray:
    return pickle.loads(path.read_bytes())
