"""Prints, for each scheme, how far a served model is from its bf16 weights in float32: the KL of
its next-token distributions, and the share of routing decisions that are the same.

All score the same replies, which the bf16 server sampled, so each is also compared, reply by reply,
with FastDeploy's W4AFP8 recipe in PyTorch. That is spared the rounding to bf16 that a server has,
and that of its own kernels.
"""

import argparse
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import torch
from serving import add_program_flag
from torch import Tensor, nn
from torch.nn.functional import pad, silu
from transformers import AutoModelForCausalLM, AutoTokenizer

# isort: split
# `serving` has put these on the path.
from waybill import Client, replay, routing_shape, serve, trace_from_reply
from waybill.accuracy.__main__ import PROMPTS
from waybill.comparison import common_experts


def mixed(experts: str, dense: str) -> list[str]:
    both = {"quantization": "mix_quant", "moe_quant_type": experts, "dense_quant_type": dense}
    return [json.dumps(both)]


# What follows --quantization, by the name of its row.
SCHEMES = {
    f"`{words}`": words.split()
    for words in (
        *("bf16", "bf16 --kv-cache-dtype fp8", "wint8", "w8a8", "block_wise_fp8", "wfp8afp8"),
        *("wint4", "w4a8", "w4afp8 --quant-group-size 128", "w4afp8"),
    )
} | {
    "`w4afp8`'s dense layers alone": mixed("bf16", "w4afp8"),
    "`w4afp8`'s experts alone": mixed("w4afp8", "bf16"),
}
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


@dataclass(frozen=True)
class Totals:
    """Sums over each reply's output."""

    tokens: Tensor
    kl: Tensor
    same: Tensor  # Each token adds the share of its layers that chose the same experts.


def compare(scores: Iterable[Scores], exact: Sequence[tuple[Tensor, Tensor]]) -> Totals:
    """The KL sums p log(p / q) - p + q over the likeliest tokens. No other term is negative."""
    sums = []
    for own, (logprobs, routes) in zip(scores, exact, strict=True):
        p, q = own.logprobs.double(), logprobs.gather(1, own.ids).double()
        same = torch.tensor(common_experts(routes, own.routes)).all(-1).double().mean(-1)
        sums.append([len(p), float((p.exp() * (p - q - 1) + q.exp()).sum()), float(same.sum())])
    return Totals(*torch.tensor(sums, dtype=torch.float64).T)


def mean_and_error(sums: Tensor, tokens: Tensor) -> tuple[float, float]:
    """For a token. Replies are independent; tokens are not."""
    mean = sums.sum() / tokens.sum()
    return float(mean), float((sums - mean * tokens).std() * len(sums) ** 0.5 / tokens.sum())


def row(name: str, own: Totals, peer: Totals) -> str:
    cells = [
        "{:.2e} ± {:.0e}".format(*mean_and_error(own.kl, own.tokens)),
        "{:+.2e} ± {:.0e}".format(*mean_and_error(own.kl - peer.kl, own.tokens)),
        "{:.1%} ± {:.1%}".format(*mean_and_error(own.same, own.tokens)),
        "{:+.1%} ± {:.1%}".format(*mean_and_error(own.same - peer.same, own.tokens)),
    ]
    if own is peer:
        cells[1] = cells[3] = ""
    return f"| {name} | {' | '.join(cells)} |"


def score_in_pytorch(model: Any, replies: Sequence[Reply]) -> Iterator[Scores]:
    for reply in replies:
        logprobs, routes = run(model, reply)
        top = logprobs.topk(TOP)
        yield Scores(top.indices, top.values, routes)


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
def quantize_experts_as_fastdeploy(model: Any) -> None:
    """15 levels a group and e4m3 a token, with down_proj alone rotated."""
    for name, module in model.model.layers.named_modules():
        if name.endswith(".experts"):
            turn = hadamard(module.down_proj.shape[-1]).to(model.device)
            for gate_up, down in zip(module.gate_up_proj, module.down_proj, strict=True):
                gate_up.copy_(as_int4(gate_up))
                down.copy_(as_int4(down @ turn))
            module.forward = partial(run_experts, module, turn)


@torch.no_grad()
def quantize_dense_layers_as_fastdeploy(model: Any) -> None:
    for name, module in model.model.layers.named_modules():
        if isinstance(module, nn.Linear) and name.endswith("_proj"):
            module.weight.copy_(blocks_as_e4m3(module.weight))
            module.register_forward_pre_hook(groups_as_e4m3)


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
    add_program_flag(parser)
    options = parser.parse_args()

    flags = [options.model, "--device", options.device, "--enable-return-routed-experts"]
    flags += ["--max-model-len=1024", "--max-total-tokens=16384"]
    with serve(*flags, program=options.program) as server:
        replies = sample(server.url, options)
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model.to(options.device).eval()
    exact = [run(model, reply) for reply in replies]
    quantize_experts_as_fastdeploy(model)
    peers_experts = compare(score_in_pytorch(model, replies), exact)
    quantize_dense_layers_as_fastdeploy(model)
    peer = compare(score_in_pytorch(model, replies), exact)

    print(f"{len(replies)} replies with {sum(reply.outputs for reply in replies)} tokens\n")
    print("| Scheme | KL for a token | Less FastDeploy's | Same experts | Less FastDeploy's |")
    print("| --- | --- | --- | --- | --- |")
    print(row("FastDeploy's W4AFP8, emulated", peer, peer))
    print(row("Its experts alone", peers_experts, peer), flush=True)
    for name, scheme in SCHEMES.items():
        with (
            serve(*flags, "--quantization", *scheme, program=options.program) as server,
            httpx.Client(base_url=server.url, timeout=None, trust_env=False) as http,
        ):
            own = compare(score_on_server(http, replies, model), exact)
        print(row(name, own, peer), flush=True)


if __name__ == "__main__":
    main()
