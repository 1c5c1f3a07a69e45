"""Soaks a server of the embedded model in all that an RL run can do to it.

Clients use every route, streamed and not; they hang up, abort and send bad requests. Meanwhile a
trainer updates the weights in four ways and sends broken ones, and the trace store comes and goes.
The cache is small, so that choices are pre-empted. Afterwards each rollout that saw one version of
the weights is replayed alone, on a fresh server without drafts or a prefix cache.

It prints its figures as JSON. The exit status is 1 if the server ends, answers wrongly, keeps a
page or a file, or grows, or if a token, a score, a text or a route differs from the replay's.
"""

import argparse
import json
import random
import shlex
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise
from pathlib import Path

from serving import BUILT_PROGRAM, ROOT, BenchError, running
from soaking.client import Client
from soaking.ledger import Ledger
from soaking.troubles import FlakyStore, Trainer, is_at_rest, write_checkpoints
from watching import Connection, memory_mib, open_files, wait_until

# isort: split
import waybill  # `serving` has put it on the path.

LAZY_FILES = 8  # Those that a GPU's driver opens only when it needs them.
RETRY_SECONDS = 1  # Some outages are shorter, and some longer.
DRAFTS = {"method": "mtp", "num_speculative_tokens": 2, "adaptive": False}
COUNTERS = ["vllm:num_preemptions_total", "fastdeploy:prefix_cache_token_num"]
COUNTERS += ["fastdeploy:spec_decode_num_accepted_tokens_total", "waybill:trace_retries_total"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--program", type=Path, default=BUILT_PROGRAM)
    add("--device", choices=["cuda", "cpu"], default="cpu")
    add("--seconds", type=float, default=1200, help="of load; a suspension does not count")
    add("--interval", type=float, default=2, help="mean seconds between the trainer's calls")
    add("--clients", type=int, default=32)
    add("--cases", type=int, default=2000, help="distinct requests; each is replayed twice at most")
    add("--most-growth", type=float, default=0.05, help="of memory, from quarter 2 to quarter 4")
    add("--flags", default="--quantization w4afp8 --threads 1", help="for every server")
    return parser.parse_args()


def soak_flags(store: FlakyStore) -> list[str]:
    replay = {"enable_routing_replay": True, "local_store_dir": str(store.link)}
    replay |= {"pad_to_max_len": False, "use_fused_put": True}
    replay |= {"retry_seconds": RETRY_SECONDS, "max_queued_bytes": 1 << 16}
    flags = ["--routing-replay-config", json.dumps(replay), "--max-num-batched-tokens=128"]
    flags += ["--speculative-config", json.dumps(DRAFTS)]
    return [*flags, "--max-num-seqs=24", "--max-total-tokens=3072"]


def gpu_mib() -> float:
    """Of all processes, since a container hides which of them holds it."""
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(float, subprocess.check_output(query).split()))


class Load:
    """Threads that repeat their actions until the time is up, or one of them fails."""

    def __init__(self) -> None:
        self._ended = threading.Event()

    def run(self, actions: list[Callable[[], None]], seconds: float) -> None:
        with ThreadPoolExecutor(len(actions)) as pool:
            threads = [pool.submit(self._repeat, action) for action in actions]
            try:
                while seconds > 0:
                    start = time.monotonic()
                    if self._ended.wait(0.25):
                        break
                    seconds -= min(time.monotonic() - start, 1)
            finally:
                self._ended.set()
        for thread in threads:
            thread.result()

    def rest(self, mean_seconds: float) -> None:
        self._ended.wait(random.uniform(0, 2 * mean_seconds))

    def _repeat(self, action: Callable[[], None]) -> None:
        try:
            while not self._ended.is_set():
                action()
        finally:
            self._ended.set()


def soak(
    server: waybill.Server,
    trainer: Trainer,
    store: FlakyStore,
    ledger: Ledger,
    args: argparse.Namespace,
) -> dict[str, list[float]]:
    """Returns the samples of each kind of memory."""
    pid, load = server.process.pid, Load()
    gauges = {"host": lambda: memory_mib(pid, "RssAnon", "RssShmem")}
    if args.device == "cuda":
        gauges["GPU"] = gpu_mib
    memory: dict[str, list[float]] = {name: [] for name in gauges}

    def train() -> None:
        load.rest(args.interval)
        trainer.act()
        for name, gauge in gauges.items():
            memory[name].append(gauge())

    def break_store() -> None:
        load.rest(5 * args.interval)
        store.go_out(random.uniform(0, min(args.interval, 2 * RETRY_SECONDS)))
        ledger.count("store outages")

    clients = [Client(server.url, i, args.cases, store, ledger) for i in range(args.clients)]
    load.run([train, break_store, *(client.act for client in clients)], args.seconds)
    for client in clients:
        client.close()
    trainer.close()
    return memory


def check_rest(server: waybill.Server, files_at_start: int, ledger: Ledger) -> None:
    with closing(Connection(server.url)) as control:
        gauges = "vllm:num_requests_running", "vllm:num_requests_waiting", "waybill:traces_queued"
        wait_until(lambda: is_at_rest(control, *gauges), "pages or requests are left at the end")
        metrics = control.metrics()
    for name in COUNTERS:
        ledger.count(name, int(metrics[name]))
    wait_until(
        lambda: open_files(server.process.pid) <= files_at_start + LAZY_FILES,
        "files or connections are left open at the end",
    )


def by_quarter(samples: list[float]) -> list[float]:
    """The medians. The first quarter is the time to warm up."""
    if len(samples) < 4:
        raise BenchError("the run is too short to judge its memory; raise --seconds")
    bounds = [len(samples) * quarter // 4 for quarter in range(5)]
    return [round(statistics.median(samples[a:b]), 1) for a, b in pairwise(bounds)]


def main(args: argparse.Namespace, scratch: Path) -> None:
    folders = write_checkpoints(ROOT / "models" / "sums", scratch)
    store, ledger = FlakyStore(scratch), Ledger()
    flags = [f"--device={args.device}", "--enable-return-routed-experts", *shlex.split(args.flags)]

    with running(args.program, [str(folders["A"]), *soak_flags(store), *flags], None) as server:
        trainer = Trainer(server.url, folders, ledger)
        files = open_files(server.process.pid)
        with closing(Connection(server.url)) as pooled:
            pooled.get("/health")
            memory = soak(server, trainer, store, ledger, args)
            pooled.get("/health")  # It has been idle all along.
        check_rest(server, files, ledger)
    for weights in "A", "B":
        alone = ["--max-num-seqs=1", "--max-total-tokens=2048", "--no-enable-prefix-caching"]
        with (
            running(args.program, [str(folders[weights]), *flags, *alone], None) as fresh,
            closing(Connection(fresh.url)) as lone,
        ):
            ledger.replay(weights, lone)

    quarters = {name: by_quarter(samples) for name, samples in memory.items()}
    figures = dict(sorted(ledger.counts.items()))
    print(json.dumps(figures | {"MiB in each quarter": quarters}, indent=2))
    if not ledger.counts["whole rollouts equal to their replay"]:
        raise BenchError("no rollout saw only one version of the weights; raise --interval")
    for name, (_, second, _, last) in quarters.items():
        if last > second * (1 + args.most_growth):
            raise BenchError(f"{name} memory grew from {second} to {last} MiB")


if __name__ == "__main__":
    try:
        with tempfile.TemporaryDirectory(prefix="waybill-soak-") as folder:
            main(parse_arguments(), Path(folder))
    except BenchError as error:
        sys.exit(f"error: {error}")
