"""Two sets of weights for the embedded model, and what a server makes of them."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from harness import EMBEDDED_MODEL
from safetensors.torch import load_file, save_file
from torch import Tensor
from waybill import RoutingShape

ROUTING = RoutingShape(num_layers=4, moe_layers=(1, 2, 3), num_experts=8, top_k=3)
# Longer than a page, so that a stale one in the prefix cache would show.
PROMPTS = [[1, *range(200 + first, 270 + first)] for first in range(4)]


@dataclass(frozen=True)
class Policy:
    folder: Path
    tensors: dict[str, Tensor]


def embedded_policy() -> Policy:
    return Policy(EMBEDDED_MODEL, load_file(EMBEDDED_MODEL / "model.safetensors"))


def shaken_policy(folder: Path) -> Policy:
    """Every tensor differs from the embedded model's, the draft layer's too."""
    generator = torch.Generator().manual_seed(0)
    tensors = {
        name: (tensor + 0.02 * torch.randn(tensor.shape, generator=generator)).to(tensor.dtype)
        for name, tensor in embedded_policy().tensors.items()
    }
    shutil.copytree(EMBEDDED_MODEL, folder, dirs_exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    return Policy(folder, tensors)


def behaviour(server) -> list:
    """Tokens, log-probabilities and traces, and the checksum, which covers the draft layer."""
    sampling = {"max_new_tokens": 8, "ignore_eos": True, "sampling_seed": 1}
    replies = server.post(
        "/generate",
        input_ids=PROMPTS,
        sampling_params=sampling,
        return_logprob=True,
        return_routed_experts=True,
    )
    infos = [reply["meta_info"] for reply in replies]
    checksum = server.http.get("/model_info").json()["weight_checksum"]
    return [checksum, *((info["output_token_logprobs"], info["routed_experts"]) for info in infos)]


def version(server) -> str:
    return server.http.get("/get_weight_version").json()["weight_version"]
