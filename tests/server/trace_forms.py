"""Each way to get a trace in a reply, read as its own clients read it."""

import base64
import io
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from harness.server import Server
from server.calls import CHAT, COMPLETIONS, SGLANG, VLLM

FLAGS = {
    **{
        form: ["--enable-return-routed-experts", "--routed-experts-format", form]
        for form in ("sglang", "vllm", "prime-rl")
    },
    "response": [
        "--routing-replay-config",
        json.dumps({"enable_routing_replay": True, "routing_store_type": "response"}),
    ],
}

# The flags' name, and the route.
WAYS = [
    ("sglang", SGLANG),
    ("sglang", CHAT),
    ("sglang", COMPLETIONS),
    ("vllm", VLLM),
    ("vllm", CHAT),
    ("vllm", COMPLETIONS),
    ("prime-rl", VLLM),
    ("prime-rl", COMPLETIONS),
    ("response", CHAT),
    ("response", COMPLETIONS),
]


@dataclass
class Shape:
    layers: int
    dense_layers: int  # The first ones.
    experts: int
    top_k: int

    def decode(self, form: str, value: Any) -> np.ndarray:
        """As [rows, MoE layers, top-k]."""
        data = base64.b64decode(value["data"] if form == "prime-rl" else value, validate=True)
        if form == "response":
            moe_layers = self.layers - self.dense_layers
            return np.frombuffer(data, "<i8").reshape(-1, moe_layers, self.top_k)
        if form == "sglang":
            rows = np.frombuffer(data, "<i4").reshape(-1, self.layers, self.top_k)
        else:
            if form == "vllm":
                rows = np.load(io.BytesIO(data))
            else:
                rows = np.frombuffer(data, value["dtype"]).reshape(value["shape"])
            assert rows.dtype == (np.uint8 if self.experts <= 256 else np.uint16)
        assert rows.shape[1:] == (self.layers, self.top_k)
        assert not rows[:, : self.dense_layers].any()
        return rows[:, self.dense_layers :].astype(np.int64)


SUMS = Shape(layers=4, dense_layers=1, experts=8, top_k=3)


@dataclass
class Way:
    server: Server
    form: str
    path: str
    shape: Shape

    def body(self, ids: list[int], start: int = 0, salt: str | None = None, **params: Any) -> dict:
        if self.path == VLLM:
            params |= {"routed_experts_prompt_start": start, "cache_salt": salt}
            return {"token_ids": ids, "sampling_params": params}
        body = {"input_ids": ids, "cache_salt": salt, self.start_field: start}
        body["return_routed_experts"] = self.form == "sglang"
        if self.path != SGLANG:
            return body | params | {"return_token_ids": True}
        names = {"max_tokens": "max_new_tokens", "seed": "sampling_seed"}
        return body | {"sampling_params": {names.get(k, k): v for k, v in params.items()}}

    @cached_property
    def start_field(self) -> str:
        return f"routed_experts_{'start_len' if self.form == 'sglang' else 'prompt_start'}"

    def roll_out(self, ids: list[int], **params: Any) -> list[tuple[list[int], np.ndarray | None]]:
        """Each choice's new tokens and its trace."""
        return self.read(self.server.post(self.path, **self.body(ids, **params)))

    def read(self, reply: Any) -> list[tuple[list[int], np.ndarray | None]]:
        if self.path == SGLANG:
            choices = reply if isinstance(reply, list) else [reply]
            pairs = [(c["output_ids"], c["meta_info"].get("routed_experts")) for c in choices]
        else:
            pairs = [(c["token_ids"], c.get("routed_experts")) for c in reply["choices"]]
            if self.form in ("sglang", "response"):
                first = reply.get("sglext", reply).get("routed_experts")
                assert pairs[0][1] == (first if len(pairs) > 1 else None)
                pairs[0] = (pairs[0][0], first)
        return [
            (ids, None if value is None else self.shape.decode(self.form, value))
            for ids, value in pairs
        ]
