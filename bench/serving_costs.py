"""Measures what serving adds to the steps: start-up, host memory, HTTP and the trace store.

`waybill bench serve` runs against a server with random weights that stores no traces, then
unpadded ones, then padded ones. With --checkpoint, it times loading that instead, beside a plain
read of its files; both start with the files out of the page cache.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
from serving import ERNIE_SHAPE, BenchError, add_program_flag, parse_metrics, running
from watching import memory_mib

STORES = {"none": None, "unpadded": False, "padded": True}
Figures = dict[str, float | str]


@dataclass(frozen=True)
class Started:
    url: str
    pid: int
    seconds: float  # To the first token.


@contextmanager
def started(args: argparse.Namespace, model: Path, *flags: str) -> Iterator[Started]:
    begun = time.perf_counter()
    with running(args.program, [str(model), *flags, *shlex.split(args.flags)], None) as server:
        body = {"prompt": [1, 2, 3], "max_tokens": 1}
        httpx.post(f"{server.url}/v1/completions", json=body, trust_env=False).raise_for_status()
        yield Started(server.url, server.process.pid, time.perf_counter() - begun)


def device_seconds(url: str) -> float:
    text = httpx.get(f"{url}/metrics", trust_env=False).raise_for_status().text
    return parse_metrics(text)["waybill:device_seconds_total"]


def measure_serving(args: argparse.Namespace, store: str) -> Figures:
    with tempfile.TemporaryDirectory(prefix="waybill-traces-") as folder:
        flags = ["--load-format=dummy"]
        if STORES[store] is not None:
            replay = {"local_store_dir": folder, "pad_to_max_len": STORES[store]}
            flags += [
                "--routing-replay-config",
                json.dumps(replay | {"enable_routing_replay": True}),
            ]
        with started(args, args.model, *flags) as server:
            before, peak = device_seconds(server.url), 0.0
            command = [
                args.program,
                "bench",
                "serve",
                server.url,
                "--json",
                *shlex.split(args.load),
            ]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as load:
                while load.poll() is None:
                    peak = max(peak, memory_mib(server.pid, "RssAnon", "RssShmem"))
                    with suppress(subprocess.TimeoutExpired):
                        load.wait(0.2)
                output = load.communicate()[0]
            if load.returncode != 0:
                raise BenchError("`waybill bench serve` failed")
            busy = device_seconds(server.url) - before
    served = json.loads(output)
    return {
        "store": store,
        "start_to_first_token_s": server.seconds,
        "peak_host_mib": peak,
        "share_of_step_rate": busy / served["seconds"],
        **served,
    }


def evict(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_whole(path: Path) -> None:
    buffer = bytearray(1 << 24)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def measure_loading(args: argparse.Namespace) -> Figures:
    files = sorted(args.checkpoint.glob("*.safetensors"))
    gigabytes = sum(path.stat().st_size for path in files) / 1e9
    figures: Figures = {"checkpoint_gb": gigabytes}
    for readers in (1, 8):
        evict(files)
        begun = time.perf_counter()
        with ThreadPoolExecutor(readers) as pool:
            list(pool.map(read_whole, files))
        figures[f"read_by_{readers}_gb_per_second"] = gigabytes / (time.perf_counter() - begun)

    def seconds_to_start(*flags: str) -> float:
        with started(args, args.checkpoint, *flags) as server:
            return server.seconds

    cached = seconds_to_start()
    dummy = seconds_to_start("--load-format=dummy")
    evict(files)
    cold = seconds_to_start()
    starts = {"start_dummy_s": dummy, "start_cached_s": cached, "start_cold_s": cold}
    return figures | starts | {"load_gb_per_second": gigabytes / (cold - dummy)}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add_program_flag(parser)
    parser.add_argument("--model", type=Path, default=ERNIE_SHAPE, help="holds a config.json")
    parser.add_argument("--checkpoint", type=Path, help="a folder of weights")
    parser.add_argument("--stores", nargs="+", choices=STORES, default=list(STORES), help="in turn")
    parser.add_argument("--flags", default="-q w4afp8 --max-model-len 8192", help="of the server")
    load = "--groups 64 --median-tokens 256 --max-tokens 1024"
    parser.add_argument("--load", default=load, help="flags of `waybill bench serve`")
    parser.add_argument("--json", action="store_true", help="print one JSON object a line")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    if args.checkpoint:
        runs = [measure_loading(args)]
    else:
        runs = [measure_serving(args, store) for store in args.stores]
    if args.json:
        print("\n".join(json.dumps(run) for run in runs))
        return
    for name in runs[0]:
        cells = (run[name] for run in runs)
        print(f"{name:28}", *(f"{x:>10}" if isinstance(x, str) else f"{x:10.3f}" for x in cells))


if __name__ == "__main__":
    try:
        main()
    except (BenchError, OSError, httpx.HTTPError) as error:
        sys.exit(f"serving_costs.py: {str(error) or repr(error)}")
