"""Rollouts from the real server, with all that a reference needs to check them."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import torch
from harness import Server, read_trace, replay_flags, serve
from torch import Tensor
from transformers import PreTrainedModel
from waybill.routers import find_routers

# Long prompts are cut into chunks, which share steps with other requests' decoding.
SMALL_ENGINE = (
    *("--max-model-len", 256, "--max-total-tokens", 4096),
    *("--max-num-seqs", 8, "--max-num-batched-tokens", 96),
)


@dataclass(frozen=True)
class Rollout:
    """Row t of each tensor but `tokens` is from the pass that took token t and scored the next."""

    tokens: Tensor
    prompt_length: int
    top_ids: Tensor  # [rows, top]
    top_logprobs: Tensor
    routes: Tensor  # [rows, MoE layers, top-k]
    inputs: dict[str, Tensor] = field(default_factory=dict)  # The model's, besides the tokens.


def make_rollout(
    prompt: list[int], reply: list[int], scores: list[dict[int, float]], routes: Tensor
) -> Rollout:
    """`scores` has each row's best tokens, and its actual token even if that is not among them."""
    assert len(scores) == len(routes) == len(prompt) + len(reply) - 1
    top = min(map(len, scores))
    best = [sorted(row, key=row.get, reverse=True)[:top] for row in scores]
    logprobs = [[row[token] for token in ids] for row, ids in zip(scores, best, strict=True)]
    return Rollout(
        torch.tensor(prompt + reply),
        len(prompt),
        torch.tensor(best),
        torch.tensor(logprobs),
        routes,
    )


def prompt_scores(entries: list[dict | None]) -> list[dict[int, float]]:
    """Reads a reply's `prompt_logprobs`."""
    assert entries[0] is None
    return [{int(token): entry["logprob"] for token, entry in row.items()} for row in entries[1:]]


def token_id(name: str) -> int:
    return int(name.removeprefix("token_id:"))


def complete(server: Server, store: Path | None, name: str, prompt: list[int], **body) -> Rollout:
    """One completion. `store` is None for a dense model."""
    choice = server.post(
        "/v1/completions",
        prompt=prompt,
        user=name,
        prompt_logprobs=body["logprobs"],
        return_token_ids=True,
        return_tokens_as_token_ids=True,
        **body,
    )["choices"][0]
    assert choice["prompt_token_ids"] == prompt
    scores = prompt_scores(choice["prompt_logprobs"])
    for row in choice["logprobs"]["top_logprobs"]:
        scores.append({token_id(token): logprob for token, logprob in row.items()})
    routes = torch.tensor(read_trace(store, name)) if store else torch.empty(len(scores), 0, 0)
    return make_rollout(prompt, choice["token_ids"], scores, routes)


def roll_out(model: PreTrainedModel, folder: Path, scratch: Path, *flags) -> list[Rollout]:
    """Serves `folder`, which holds `model`, and samples it on several random prompts at once."""
    store = scratch / "traces" if find_routers(model) else None
    generator = torch.Generator().manual_seed(0)
    prompts = [
        torch.randint(model.config.vocab_size, (length,), generator=generator).tolist()
        for length in (3, 141)
    ]
    body = {"max_tokens": 70, "ignore_eos": True, "temperature": 1.0, "logprobs": 128}
    recording = replay_flags(store) if store else []
    with serve(folder, *SMALL_ENGINE, *recording, *flags) as server, ThreadPoolExecutor() as pool:
        pending = [
            pool.submit(complete, server, store, f"rollout-{i}", prompt, seed=i, **body)
            for i, prompt in enumerate(prompts)
        ]
        return [rollout.result() for rollout in pending]
