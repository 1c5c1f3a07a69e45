"""Prints, for each scheme, how far a served model is from its bf16 weights in float32: the KL of
its next-token distributions, and the share of routing decisions that are the same.

All score the same replies, which the bf16 server sampled. The last row is FastDeploy's W4AFP8
recipe in PyTorch. It is spared the rounding to bf16 that a server has, and that of its own kernels.
"""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu
from transformers import AutoModelForCausalLM, AutoTokenizer
from waybill import Client, replay, routing_shape, serve, trace_from_reply
from waybill.accuracy.__main__ import PROMPTS
from waybill.comparison import common_experts

SCHEMES = (
    *("bf16", "wint8", "w8a8", "block_wise_fp8", "wfp8afp8", "wint4", "w4a8"),
    *("w4afp8 --quant-group-size 128", "w4afp8"),
)
GROUP = 128
TOP = 32


@dataclass(frozen=True)
class Reply:
    tokens: list[int]  # The prompt, then the output.
    outputs: int


@dataclass(frozen=True)
class Scores:
    """Of the passes that scored a reply's output."""

    ids: Tensor  # [outputs, TOP]: the likeliest tokens.
    logprobs: Tensor
    routes: Tensor  # [outputs, MoE layers, top-k]


def score_on_server(http: httpx.Client, replies: Sequence[Reply], model: Any) -> Iterator[Scores]:
    shape = routing_shape(model)
    for reply in replies:
        body = {
            "input_ids": reply.tokens,
            "sampling_params": {"max_new_tokens": 1, "temperature": 1},
            "return_logprob": True,
            "logprob_start_len": len(reply.tokens) - reply.outputs - 1,
            "top_logprobs_num": TOP,
            "return_routed_experts": True,
        }
        answer = http.post("/generate", json=body).raise_for_status().json()
        tops = answer["meta_info"]["input_top_logprobs"][-reply.outputs :]
        table = torch.tensor([[entry[:2] for entry in row] for row in tops], dtype=torch.float64)
        routes = torch.tensor(trace_from_reply(answer, shape))
        yield Scores(table[..., 1].long(), table[..., 0], routes[-reply.outputs - 1 : -1])


@torch.no_grad()
def run(model: Any, reply: Reply) -> tuple[Tensor, Tensor]:
    """All log-probabilities, and the model's own routes."""
    tokens = torch.tensor([reply.tokens[:-1]], device=model.device)
    shape = routing_shape(model)
    unused = torch.arange(shape.top_k).expand(tokens.shape[1], len(shape.moe_layers), -1)
    with replay(model, unused, force=False) as seen:
        logits = model(tokens, use_cache=False, logits_to_keep=reply.outputs).logits[0]
    return logits.log_softmax(-1).cpu(), torch.tensor(seen.own_routes()[0][-reply.outputs :])


def row(name: str, scores: Sequence[Scores], exact: Sequence[tuple[Tensor, Tensor]]) -> str:
    """The KL sums p log(p / q) - p + q over the likeliest tokens. No other term is negative."""
    divergences, same = [], []
    for own, (logprobs, routes) in zip(scores, exact, strict=True):
        p, q = own.logprobs.double(), logprobs.gather(1, own.ids).double()
        divergences.append((p.exp() * (p - q - 1) + q.exp()).sum())
        same.append(torch.tensor(common_experts(routes, own.routes)).all(-1))
    kl, cells = torch.stack(divergences), torch.cat(same)
    mean = kl.sum() / len(cells)
    error = kl.std() * len(kl) ** 0.5 / len(cells)  # Replies are independent; tokens are not.
    return f"| {name} | {mean:.2e} ± {error:.0e} | {cells.float().mean():.1%} |"


def in_groups(matrix: Tensor) -> Tensor:
    return torch.unflatten(pad(matrix, (0, -matrix.shape[-1] % GROUP)), -1, (-1, GROUP))


def as_e4m3(values: Tensor, dims: tuple[int, ...], largest: int = 448) -> Tensor:
    scales = values.abs().amax(dims, keepdim=True).clamp(min=1e-10) / largest
    return (values / scales).to(torch.float8_e4m3fn).float() * scales


def groups_as_e4m3(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return as_e4m3(in_groups(inputs[0]), (-1,)).flatten(-2)[..., : inputs[0].shape[-1]]


def blocks_as_e4m3(weights: Tensor) -> Tensor:
    blocks = [as_e4m3(rows, (0, 2)) for rows in in_groups(weights).split(GROUP)]
    return torch.cat(blocks).flatten(1)[:, : weights.shape[1]]


def as_int4(weights: Tensor) -> Tensor:
    groups = in_groups(weights)
    steps = groups.abs().amax(-1, keepdim=True).clamp(min=1e-8) / 7
    return ((groups / steps).round() * steps).flatten(-2)[..., : weights.shape[-1]]


def hadamard(width: int) -> Tensor:
    """Orthonormal, in the largest blocks of up to 512 that divide the width."""
    block = torch.ones(1, 1)
    while len(block) < min(width & -width, 512):
        block = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5, block)
    return torch.kron(torch.eye(width // len(block)), block)


def run_experts(experts: Any, turn: Tensor, rows: Tensor, routes: Tensor, gates: Tensor) -> Tensor:
    output = torch.zeros_like(rows)
    for expert in routes.unique().tolist():
        tokens, choices = torch.where(routes == expert)
        gate, up = (as_e4m3(rows[tokens], (1,), 440) @ experts.gate_up_proj[expert].T).chunk(2, 1)
        down = as_e4m3((silu(gate) * up) @ turn, (1,), 440) @ experts.down_proj[expert].T
        output.index_add_(0, tokens, down * gates[tokens, choices, None])
    return output


@torch.no_grad()
def apply_fastdeploys_recipe(model: Any) -> None:
    """Experts get 15 levels a group and e4m3 a token, with down_proj alone rotated."""
    for name, module in model.model.layers.named_modules():
        if isinstance(module, nn.Linear) and name.endswith("_proj"):
            module.weight.copy_(blocks_as_e4m3(module.weight))
            module.register_forward_pre_hook(groups_as_e4m3)
        elif name.endswith(".experts"):
            turn = hadamard(module.down_proj.shape[-1]).to(model.device)
            module.gate_up_proj.copy_(as_int4(module.gate_up_proj))
            module.down_proj.copy_(as_int4(module.down_proj @ turn))
            module.forward = partial(run_experts, module, turn)


def sample(url: str, options: argparse.Namespace) -> list[Reply]:
    tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
    questions = options.prompts.read_text("utf-8").splitlines() if options.prompts else PROMPTS
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    sampling = {"temperature": 1, "max_new_tokens": options.max_tokens, "sampling_seed": 0}
    with Client(url) as client:
        rollouts = client.generate(prompts, n=options.samples, **sampling)
    return [Reply(each.prompt + each.output, len(each.output)) for each in rollouts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or a Hugging Face name")
    parser.add_argument("--prompts", type=Path, help="a user message on each line")
    parser.add_argument("--samples", type=int, default=4, help="replies to each")
    parser.add_argument("--max-tokens", type=int, default=256, help="of each reply")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--program", default="waybill", help="the server")
    options = parser.parse_args()

    flags = [options.model, "--device", options.device, "--enable-return-routed-experts"]
    flags += ["--max-model-len=1024", "--max-total-tokens=16384"]
    with serve(*flags, program=options.program) as server:
        replies = sample(server.url, options)
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model.to(options.device).eval()
    exact = [run(model, reply) for reply in replies]
    print(f"{len(replies)} replies with {sum(reply.outputs for reply in replies)} tokens\n")
    print("| Scheme | KL for a token | Same experts |\n| --- | --- | --- |")
    for scheme in SCHEMES:
        with (
            serve(*flags, "--quantization", *scheme.split(), program=options.program) as server,
            httpx.Client(base_url=server.url, timeout=None, trust_env=False) as http,
        ):
            scores = list(score_on_server(http, replies, model))
        print(row(f"`{scheme}`", scores, exact), flush=True)

    apply_fastdeploys_recipe(model)
    scores = []
    for reply in replies:
        logprobs, routes = run(model, reply)
        top = logprobs.topk(TOP)
        scores.append(Scores(top.indices, top.values, routes))
    print(row("FastDeploy's W4AFP8, emulated", scores, exact))


if __name__ == "__main__":
    main()
