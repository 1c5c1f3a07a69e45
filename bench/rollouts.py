"""Serves many concurrent rollouts of a model's shape, and times decoding while all of them run.

Weights are random, prompts are distinct random tokens, and every rollout's routing trace goes to
the local store and is checked. The stock PyTorch step with FP8 experts then runs on the same card.
The exit status is 1 if a trace is wrong or a layer uses no more than 90% of its experts.
"""

import argparse
import asyncio
import json
import shlex
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from serving import (
    BENCH,
    ERNIE_SHAPE,
    BenchError,
    add_model_flags,
    add_program_flag,
    parse_metrics,
    serve,
)

# isort: split
from waybill import LocalStore, TraceError  # `serving` has put it on the path.

BASELINE_BATCH, BASELINE_CONTEXT = 256, 2048
LEAST_SHARE_IN_USE = 0.9
POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Sample:
    """One reading of /metrics."""

    clock: float
    steps: float
    decode_steps: float
    decode_rows: float
    decode_seconds: float
    generated: float


@dataclass(frozen=True)
class Decoding:
    """The stretch in which every step decoded every rollout."""

    steps: int
    mean_context: float
    server_step_ms: float
    client_step_ms: float
    tokens_per_second: float


@dataclass(frozen=True)
class Routing:
    traces: int
    rows: int
    # For each layer, among the generated tokens that sit at one position of all rollouts, which is
    # as many as a step holds.
    share_in_use: list[float]


async def read_metrics(client: httpx.AsyncClient) -> Sample:
    before = time.perf_counter()
    text = (await client.get("/metrics")).raise_for_status().text
    clock = (before + time.perf_counter()) / 2
    values = parse_metrics(text)
    return Sample(
        clock=clock,
        steps=values["waybill:steps_total"],
        decode_steps=values["waybill:decode_steps_total"],
        decode_rows=values["waybill:decode_rows_total"],
        decode_seconds=values["waybill:decode_seconds_total"],
        generated=values["fastdeploy:generation_tokens_total"],
    )


async def roll_out(client: httpx.AsyncClient, index: int, prompt: list[int], tokens: int) -> None:
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 1, "ignore_eos": True}
    response = await client.post("/v1/completions", json=body | {"user": f"rollout-{index}"})
    if response.status_code != 200:
        raise BenchError(f"rollout {index} got {response.status_code}: {response.text}")
    if (returned := response.json()["usage"]["completion_tokens"]) != tokens:
        raise BenchError(f"rollout {index} has {returned} tokens, not {tokens}")


async def roll_out_all(url: str, prompts: list[list[int]], tokens: int) -> list[Sample]:
    """Sends all prompts at once, and reads the metrics until the last reply."""
    limits = httpx.Limits(max_connections=None)
    async with (
        httpx.AsyncClient(base_url=url, timeout=None, limits=limits, trust_env=False) as client,
        httpx.AsyncClient(base_url=url, timeout=60, trust_env=False) as monitor,
    ):
        replies = asyncio.gather(*(roll_out(client, i, p, tokens) for i, p in enumerate(prompts)))
        samples = []
        while not replies.done():
            samples.append(await read_metrics(monitor))
            await asyncio.wait([replies], timeout=POLL_SECONDS)
        await replies
    return samples


def time_decoding(samples: list[Sample], rollouts: int, prompt_tokens: int) -> Decoding:
    """Takes only the intervals between readings in which every step was a full decode step."""
    full = [
        (a, b)
        for a, b in pairwise(samples)
        if b.steps - a.steps == b.decode_steps - a.decode_steps > 0
        and b.decode_rows - a.decode_rows == rollouts * (b.steps - a.steps)
    ]
    if not full:
        raise BenchError(
            f"all {rollouts} rollouts never decoded together for long enough to time; "
            "raise --new-tokens, or lower --rollouts if the cache is too small for them"
        )
    first, last = full[0][0], full[-1][1]
    steps = last.steps - first.steps
    if last.decode_rows - first.decode_rows != rollouts * steps:
        raise BenchError("decoding was interrupted by pre-emption; lower --rollouts")
    return Decoding(
        steps=int(steps),
        mean_context=prompt_tokens + (first.generated + last.generated) / 2 / rollouts,
        server_step_ms=1e3 * (last.decode_seconds - first.decode_seconds) / steps,
        client_step_ms=1e3 * (last.clock - first.clock) / steps,
        tokens_per_second=rollouts * steps / (last.clock - first.clock),
    )


def check_traces(store: Path, config: dict[str, Any], args: argparse.Namespace) -> Routing:
    experts = first_of(config, "moe_num_experts", "n_routed_experts", "num_experts")
    top_k = first_of(config, "moe_k", "num_experts_per_tok")
    dense = config.get("moe_layer_start_index", config.get("first_k_dense_replace", 0))
    layers, rows = config["num_hidden_layers"] - dense, args.prompt_tokens + args.new_tokens - 1
    used = np.zeros((layers, rows - args.prompt_tokens, experts), dtype=bool)
    for index in range(args.rollouts):
        trace = LocalStore(store).read(f"rollout-{index}")  # Refuses an id that a cell repeats.
        if trace.shape != (rows, layers, top_k) or trace.max() >= experts:
            raise BenchError(
                f"rollout-{index} has the shape {trace.shape} and ids up to {trace.max()}, "
                f"not {(rows, layers, top_k)} of {experts} experts"
            )
        np.put_along_axis(used, trace[args.prompt_tokens :].swapaxes(0, 1), True, axis=2)
    return Routing(args.rollouts, rows, used.mean(axis=(1, 2)).tolist())


def first_of(config: dict[str, Any], *keys: str) -> int:
    for key in keys:
        if key in config:
            return int(config[key])
    raise BenchError(f"the model's config.json has none of {', '.join(keys)}")


def measure(args: argparse.Namespace) -> tuple[Decoding, Routing]:
    config = json.loads((args.model / "config.json").read_text())
    size = (args.rollouts, args.prompt_tokens)
    prompts = np.random.default_rng(0).integers(config["vocab_size"], size=size).tolist()
    with tempfile.TemporaryDirectory(prefix="waybill-traces-") as store:
        replay = {"enable_routing_replay": True, "local_store_dir": store, "pad_to_max_len": False}
        flags = {
            "--load-format": "dummy",
            "--device": args.device,
            "--quantization": args.quantization,
            "--max-num-seqs": args.rollouts,
            "--max-model-len": args.prompt_tokens + args.new_tokens,
            "--max-num-batched-tokens": args.step_tokens,
            "--routing-replay-config": json.dumps(replay),
        }
        arguments = [str(word) for flag in flags.items() for word in flag]
        with serve(args.program, [str(args.model), *arguments, *shlex.split(args.flags)]) as url:
            samples = asyncio.run(roll_out_all(url, prompts, args.new_tokens))
        # A server that stops has written all its traces.
        routing = check_traces(Path(store), config, args)
    return time_decoding(samples, args.rollouts, args.prompt_tokens), routing


def run_baseline() -> dict[str, Any]:
    command = [sys.executable, str(BENCH / "torch_step.py"), "--json", "--experts", "fp8"]
    run = subprocess.run([*command, "--cases", str(BASELINE_BATCH)], stdout=subprocess.PIPE)
    if run.returncode != 0:
        raise BenchError("torch_step.py failed; --no-baseline leaves it out")
    return dict(json.loads(run.stdout.splitlines()[-1]))


def describe(decoding: Decoding, routing: Routing) -> str:
    return (
        f"waybill  {decoding.server_step_ms:.3f} ms a step by its metrics, "
        f"{decoding.client_step_ms:.3f} ms by the client's clock, "
        f"{decoding.tokens_per_second:.0f} tok/s\n"
        f"         over {decoding.steps} steps of {routing.traces} rollouts, "
        f"at a mean context of {decoding.mean_context:.0f}\n"
        f"traces   {routing.traces} of {routing.rows} rows, each with distinct ids\n"
        f"experts  % in use among one token of each rollout, by layer: "
        + " ".join(f"{100 * share:.0f}" for share in routing.share_in_use)
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_program_flag(parser)
    add_model_flags(parser)
    parser.add_argument("--rollouts", type=int, default=BASELINE_BATCH)
    parser.add_argument("--prompt-tokens", type=int, default=BASELINE_CONTEXT)
    parser.add_argument("--new-tokens", type=int, default=256)
    parser.add_argument("--step-tokens", type=int, default=8192, help="the most rows of a step")
    parser.add_argument("--no-baseline", action="store_true", help="do not run the PyTorch step")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    args = parser.parse_args()
    if min(args.rollouts, args.prompt_tokens, args.new_tokens - 1) < 1:
        parser.error("--rollouts and --prompt-tokens must be at least 1, and --new-tokens 2")
    setting = (args.model.resolve(), args.device, args.rollouts, args.prompt_tokens)
    comparable = setting == (ERNIE_SHAPE, "cuda", BASELINE_BATCH, BASELINE_CONTEXT)
    if not comparable and not args.no_baseline:
        parser.error("the baseline has only the default model, device and sizes; add --no-baseline")
    return args


def main() -> None:
    args = parse_arguments()
    decoding, routing = measure(args)
    if not args.json:
        print(describe(decoding, routing), flush=True)
    baseline = None if args.no_baseline else run_baseline()
    if args.json:
        print(json.dumps(asdict(decoding) | asdict(routing) | {"baseline": baseline}))
    elif baseline:
        print(
            f"PyTorch  {baseline['ms']:.3f} ms a step with FP8 experts at a context of "
            f"{BASELINE_CONTEXT}, on {baseline['device']}\n"
            f"speed-up {baseline['ms'] / decoding.client_step_ms:.2f}, by the client's clock"
        )
    if (share := min(routing.share_in_use)) <= LEAST_SHARE_IN_USE:
        raise BenchError(f"a layer uses only {share:.0%} of its experts, which flatters the timing")


if __name__ == "__main__":
    try:
        main()
    except (BenchError, TraceError, OSError, httpx.HTTPError) as error:
        sys.exit(f"rollouts.py: {str(error) or repr(error)}")
