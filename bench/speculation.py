"""Times decoding without speculation, with adaptive MTP, and with one draft in every step.

Three servers of a model's shape run one after the other. Weights are random, so nearly every draft
is rejected: the worst case for adaptive drafting. Times are the server's own, of the steps that
only decode, probes included. The exit status is 1 if a target is missed.
"""

import argparse
import json
import random
import shlex
import sys
from dataclasses import dataclass
from typing import Any

import httpx
from serving import BenchError, add_model_flags, add_program_flag, parse_metrics, serve

PROMPT_TOKENS = 8
WARM_UP_TOKENS = 2  # Too few for a probe, which must fall in the timed steps.
# Low, since the draft shares the model's noise, which would outweigh random logits.
TEMPERATURE = 0.1
PUBLISHED_ACCEPTANCE = 0.7
LEAST_ADAPTIVE_SPEED = 0.95
MOST_DRAFT_COST = 1.4


@dataclass(frozen=True)
class Decoding:
    steps: float
    rows: float
    seconds: float
    drafts: float
    accepted: float

    @property
    def tokens_per_second(self) -> float:
        return (self.rows - self.drafts + self.accepted) / self.seconds

    @property
    def step_ms(self) -> float:
        return 1e3 * self.seconds / self.steps


def read_counters(client: httpx.Client) -> list[float]:
    values = parse_metrics(client.get("/metrics").raise_for_status().text)
    return [
        values["waybill:decode_steps_total"],
        values["waybill:decode_rows_total"],
        values["waybill:decode_seconds_total"],
        values["fastdeploy:spec_decode_num_draft_tokens_total"],
        values["fastdeploy:spec_decode_num_accepted_tokens_total"],
    ]


def decode(client: httpx.Client, vocabulary: int, batch: int, tokens: int) -> Decoding:
    """Every server gets the same prompts and seed, and so generates the same tokens."""
    chance = random.Random(f"{batch} {tokens}")
    prompts = [chance.choices(range(vocabulary), k=PROMPT_TOKENS) for _ in range(batch)]
    sampling = {"temperature": TEMPERATURE, "top_p": 1, "seed": 0, "ignore_eos": True}
    body = {"prompt": prompts, "max_tokens": tokens} | sampling
    before = read_counters(client)
    reply = client.post("/v1/completions", json=body)
    if reply.status_code != 200:
        raise BenchError(f"a batch of {batch} got {reply.status_code}: {reply.text}")
    return Decoding(*(b - a for a, b in zip(before, read_counters(client), strict=True)))


def measure(
    args: argparse.Namespace, batches: list[int], speculation: dict[str, Any]
) -> dict[int, Decoding]:
    vocabulary = json.loads((args.model / "config.json").read_text())["vocab_size"]
    flags = {
        "--load-format": "dummy",
        "--device": args.device,
        "--quantization": args.quantization,
        "--max-num-seqs": max(args.batches),
        "--max-model-len": 2 * (PROMPT_TOKENS + args.new_tokens),
        "--max-num-batched-tokens": max(args.batches) * PROMPT_TOKENS,
        "--speculative-config": json.dumps(speculation),
    }
    arguments = [str(word) for flag in flags.items() for word in flag]
    with (
        serve(args.program, [str(args.model), *arguments, *shlex.split(args.flags)]) as url,
        httpx.Client(base_url=url, timeout=None, trust_env=False) as client,
    ):
        decode(client, vocabulary, batches[0], WARM_UP_TOKENS)
        return {batch: decode(client, vocabulary, batch, args.new_tokens) for batch in batches}


def compare_adaptive(plain: dict[int, Decoding], adaptive: dict[int, Decoding]) -> bool:
    print("batch  plain ms  plain tok/s  MTP tok/s  ratio  drafts  accepted")
    ratios = []
    for batch, off in plain.items():
        on = adaptive[batch]
        ratios.append(on.tokens_per_second / off.tokens_per_second)
        print(
            f"{batch:5}  {off.step_ms:8.3f}  {off.tokens_per_second:11.0f}  "
            f"{on.tokens_per_second:9.0f}  {ratios[-1]:5.3f}  {on.drafts:6.0f}  {on.accepted:8.0f}"
        )
    print(f"least ratio {min(ratios):.3f}; the target is {LEAST_ADAPTIVE_SPEED}", flush=True)
    return min(ratios) >= LEAST_ADAPTIVE_SPEED


def compare_one_draft(plain: Decoding, drafting: Decoding) -> bool:
    cost = drafting.step_ms / plain.step_ms
    derived = 1e3 * (1 + PUBLISHED_ACCEPTANCE) / drafting.step_ms
    print(
        f"batch 1, one draft: {drafting.step_ms:.3f} ms a step, {cost:.3f} times a plain one; "
        f"the target is {MOST_DRAFT_COST}\n"
        f"  {drafting.steps:.0f} steps verified {drafting.drafts:.0f} drafts "
        f"and accepted {drafting.accepted:.0f}\n"
        f"  derived for {PUBLISHED_ACCEPTANCE:.0%} acceptance: {derived:.0f} tok/s, "
        f"against {plain.tokens_per_second:.0f} without"
    )
    return cost <= MOST_DRAFT_COST


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_program_flag(parser)
    add_model_flags(parser)
    parser.add_argument("--batches", type=int, nargs="+", default=[2**i for i in range(9)])
    parser.add_argument("--new-tokens", type=int, default=300)
    args = parser.parse_args()
    if min(*args.batches, args.new_tokens - 1) < 1:
        parser.error("--batches must be at least 1, and --new-tokens 2")
    return args


def main() -> None:
    args = parse_arguments()
    batches = sorted({1, *args.batches})
    plain = measure(args, batches, {"method": "naive"})
    never_loses = compare_adaptive(plain, measure(args, batches, {"method": "mtp"}))
    drafting = measure(args, [1], {"method": "mtp", "adaptive": False})
    if not (compare_one_draft(plain[1], drafting[1]) and never_loses):
        raise BenchError("a target was missed")


if __name__ == "__main__":
    try:
        main()
    except (BenchError, OSError, httpx.HTTPError) as error:
        sys.exit(f"speculation.py: {str(error) or repr(error)}")
