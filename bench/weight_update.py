"""Times weight updates, release and restore, as a trainer on the server's own device sees them.

This process holds random bf16 tensors of the model's shape, as `transformers` lays them out. The
server starts with other random weights. Each result is printed as a line of JSON once it is known.
The exit status is 1 if an update does not change the output, or if anything else does.
"""

import argparse
import json
import shlex
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from serving import BenchError, add_model_flags, add_program_flag, serve
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

# isort: split
import waybill  # `serving` has put it on the path.

T = TypeVar("T")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_program_flag(parser)
    add_model_flags(parser)
    add = parser.add_argument
    add("--cache-tokens", type=int, default=65536, help="the trainer's tensors need the rest")
    add("--bucket-mib", type=int, nargs="+", default=[1024, 4096], help="each is timed")
    add("--repeats", type=int, default=3)
    return parser.parse_args()


def random_state(folder: Path, device: str) -> dict[str, Tensor]:
    with torch.device("meta"):
        config = AutoConfig.from_pretrained(folder)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    torch.manual_seed(0)
    state = {}
    for name, layout in model.named_parameters():  # Lists a tied head once.
        mean = 1.0 if name.endswith("norm.weight") else 0.0
        state[name] = torch.empty_like(layout, device=device).detach().normal_(mean, 0.02)
    return state


def timed(action: Callable[[], T]) -> tuple[float, T]:
    start = time.perf_counter()
    result = action()
    return round(time.perf_counter() - start, 4), result


def used_bytes(device: str) -> int:
    """By all processes, since a container hides which of them holds a GPU's memory."""
    if device == "cuda":
        free, total = torch.cuda.mem_get_info()
        return total - free
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return int(fields["AnonPages"].split()[0]) * 1024


def report(**result: Any) -> None:
    print(json.dumps(result), flush=True)


def output_of(client: waybill.Client) -> list[list[float]]:
    prompts = [list(range(first, first + 8)) for first in range(4)]
    rollouts = client.generate(prompts, max_new_tokens=8, temperature=0, ignore_eos=True)
    return [rollout.logprobs for rollout in rollouts]


def time_updates(
    client: waybill.Client, state: dict[str, Tensor], args: argparse.Namespace
) -> None:
    transport: Any = "cuda_ipc" if args.device == "cuda" else "shared_memory"
    for mib in args.bucket_mib:
        send = partial(client.update_weights, state, transport=transport, bucket_bytes=mib << 20)
        for _ in range(args.repeats):
            seconds, update = timed(send)
            unsent = len(update.tensors_not_sent)
            report(update_seconds=seconds, bucket_mib=mib, checksum=update.checksum, unsent=unsent)


def time_releases(client: waybill.Client, without_server: int, args: argparse.Namespace) -> None:
    for _ in range(args.repeats):
        held = used_bytes(args.device) - without_server
        release_seconds, _ = timed(client.release_memory)
        left = used_bytes(args.device) - without_server
        restore_seconds, _ = timed(client.restore_memory)
        report(
            release_seconds=release_seconds,
            restore_seconds=restore_seconds,
            server_mib=held >> 20,
            released_server_mib=left >> 20,
            freed_share=round(1 - left / held, 4),
        )


def main() -> None:
    args = parse_arguments()
    state = random_state(args.model, args.device)
    if args.device == "cuda":
        torch.cuda.synchronize()
    report(tensors=len(state), gigabytes=sum(tensor.nbytes for tensor in state.values()) / 1e9)
    without_server = used_bytes(args.device)
    flags = [str(args.model), "--load-format=dummy", f"--device={args.device}"]
    flags += [f"--quantization={args.quantization}", f"--max-total-tokens={args.cache_tokens}"]
    flags += ["--max-model-len=2048", *shlex.split(args.flags)]
    with serve(args.program, flags) as url, waybill.Client(url) as client:
        before = output_of(client)
        try:
            time_updates(client, state, args)
        except (waybill.ServerError, OSError) as error:  # The rest can still be timed.
            report(update_error=str(error))
        after = output_of(client)
        time_releases(client, without_server, args)
        if after == before:
            raise BenchError("the update did not change the output")
        if output_of(client) != after:
            raise BenchError("releasing and restoring the memory changed the output")


if __name__ == "__main__":
    try:
        main()
    except (BenchError, waybill.ServerError) as error:
        sys.exit(f"error: {error}")
