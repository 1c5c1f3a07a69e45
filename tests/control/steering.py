"""Two sets of weights, the ways to send them, and rollouts that tell them apart."""

import base64
import os
import shutil
import uuid
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import EMBEDDED_MODEL, Server, serve
from safetensors.torch import load_file, save, save_file
from server.calls import SGLANG, metrics, wait_until

Tensors = dict[str, torch.Tensor]

MTP = '{"method": "mtp", "num_speculative_tokens": 2, "adaptive": false}'
FLAGS = ["--quantization", "w4afp8", "--speculative-config", MTP, "--enable-return-routed-experts"]
LIMITS = ["--threads", 1, "--max-total-tokens", 4096, "--max-num-seqs", 4]
LAYERS, TOP_K, EXPERTS = 4, 3, 8  # Of the embedded model.
LAST_TENSOR = "model.layers.3.mlp.experts.7.down_proj.weight"


def start(model: Path, device: str, *flags: Any):
    return serve(model, "--device", device, *FLAGS, *LIMITS, *flags)


def weights_a() -> Tensors:
    return load_file(EMBEDDED_MODEL / "model.safetensors")


def weights_b() -> Tensors:
    """Every tensor differs from A's."""
    noise = torch.Generator().manual_seed(0)
    return {
        name: (t + 0.1 * (t.float().std() + 0.01) * torch.randn(t.shape, generator=noise)).to(t)
        for name, t in sorted(weights_a().items())
    }


def write_checkpoint(folder: Path, tensors: Tensors) -> Path:
    shutil.copytree(EMBEDDED_MODEL, folder)
    save_file(tensors, folder / "model.safetensors")
    return folder


def as_in_a_trainer(tensors: Tensors) -> Tensors:
    """With the tied head listed, and each layer's experts fused."""
    tensors = tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}
    for layer in range(1, LAYERS):
        experts = f"model.layers.{layer}.mlp.experts."
        gate, up, down = (
            torch.stack([tensors.pop(f"{experts}{e}.{part}_proj.weight") for e in range(EXPERTS)])
            for part in ("gate", "up", "down")
        )
        tensors |= {experts + "gate_up_proj": torch.cat([gate, up], 1), experts + "down_proj": down}
    return tensors


@contextmanager
def shared_batch(tensors: Tensors) -> Iterator[dict]:
    """The body of a /weights/put."""
    path = Path("/dev/shm", f"waybill-test-{uuid.uuid4().hex}")
    entries = []
    try:
        with path.open("wb") as file:
            for name, t in tensors.items():
                place = {"offset": file.tell(), "dtype": str(t.dtype), "shape": list(t.shape)}
                entries.append({"name": name} | place)
                file.write(t.contiguous().view(torch.uint8).numpy().tobytes())
        yield {"buffers": [{"shared_memory": path.name}], "tensors": entries}
    finally:
        os.unlink(path)


def from_disk(server: Server, folder: Path, **fields: Any) -> dict:
    return server.post("/update_weights_from_disk", model_path=str(folder), **fields)


def by_shared_memory(server: Server, folder: Path, **fields: Any) -> dict:
    items = list(as_in_a_trainer(load_file(folder / "model.safetensors")).items())
    server.post("/weights/begin")
    for half in (items[::2], items[1::2]):
        with shared_batch(dict(half)) as batch:
            server.post("/weights/put", **batch)
    return server.post("/weights/commit", **fields)


def by_upload(server: Server, folder: Path, **fields: Any) -> dict:
    data = save({name: t.float() for name, t in load_file(folder / "model.safetensors").items()})
    server.post("/weights/begin")
    server.http.post("/weights/upload?more=true", content=data[:1001]).raise_for_status()
    server.http.post("/weights/upload", content=data[1001:]).raise_for_status()
    return server.post("/weights/commit", **fields)


def refusal(server: Server, path: str, **body: Any) -> str:
    """The whole reply to a call that must get a 400."""
    response = server.http.post(path, json=body)
    assert response.status_code == 400, response.text
    return response.text


def model_info(server: Server) -> tuple[str, str]:
    info = server.http.get("/model_info").json()
    return info["weight_version"], info["weight_checksum"]


def prompt(theme: int) -> list[int]:
    """Longer than a page."""
    return [3 + (theme * 31 + i * i) % 380 for i in range(70)]


def generate(server: Server, ids: list[list[int]], lengths: list[int], **fields: Any) -> list[dict]:
    """Each prompt's first token is its seed."""
    settings = [
        {"max_new_tokens": length, "sampling_seed": tokens[0], "ignore_eos": True}
        for tokens, length in zip(ids, lengths, strict=True)
    ]
    fields |= {"return_logprob": True, "return_routed_experts": True}
    replies = server.post(SGLANG, input_ids=ids, sampling_params=settings, **fields)
    return [reply["meta_info"] for reply in replies]


def scored_tokens(info: dict) -> list[list]:
    return [triple[:2] for triple in info["output_token_logprobs"]]


def routes(info: dict) -> list:
    ids = np.frombuffer(base64.b64decode(info["routed_experts"]), np.int32)
    return ids.reshape(-1, LAYERS, TOP_K).tolist()


def fingerprint(server: Server) -> list[tuple]:
    """Tokens, log-probabilities, routes and accepted drafts of four rollouts."""
    infos = generate(server, [prompt(theme) for theme in range(4)], [16] * 4)
    return [(scored_tokens(i), routes(i), i["spec_accept_token_num"]) for i in infos]


def generated_tokens(server: Server) -> float:
    return metrics(server)["fastdeploy:generation_tokens_total"]


def let_run(server: Server) -> None:
    """Returns once every running choice has had a step."""
    before = generated_tokens(server)
    wait_until(lambda: generated_tokens(server) > before + 100)


LOAD = [prompt(theme) for theme in range(10, 310)]


@contextmanager
def under_load(server: Server) -> Iterator[Future]:
    """LOAD's rollouts are under way. They differ in length, so that they never all end at once."""
    lengths = [300 + 37 * (i % 7) for i in range(len(LOAD))]
    with ThreadPoolExecutor(1) as pool:
        infos = pool.submit(generate, server, LOAD, lengths, rid="load")
        try:
            let_run(server)
            yield infos
        finally:
            server.post("/abort_request", abort_all=True)
