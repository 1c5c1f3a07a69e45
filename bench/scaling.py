"""Measures how a server's costs grow with its load, and how it bears many connections.

Each load runs at a usual size and at ten times that, on fresh servers of a model so small that the
server's own work shows. `seconds` is the CPU time of every thread but the step thread, plus that
thread's time outside the model. `mib` is the peak resident memory over an idle server's. Both are
the least of the repeats. Each result is a line of JSON.
"""

import argparse
import json
import resource
import selectors
import shlex
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from dialects import CHAT, COMPLETIONS, ROUTES, SGLANG, Json, request_body
from serving import ROOT, BenchError, add_program_flag, running
from watching import Connection, memory_mib, wait_until

# isort: split
import waybill  # `serving` has put it on the path.

TINY = {"num_hidden_layers": 2, "moe_layer_end_index": 1, "num_nextn_predict_layers": 0}
TINY |= {"hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 32}
TINY |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
TINY |= {"max_position_embeddings": 1 << 16}
SHORT: Json = {"max_tokens": 16, "ignore_eos": True, "trace": True}


def long_prompt(control: Connection, tokens: int) -> None:
    body = request_body(SGLANG, "27 + 45 = " * (tokens // 8), **SHORT)
    control.post(SGLANG, body | {"logprob_start_len": 0})


def many_messages(control: Connection, count: int) -> None:
    messages = [{"role": ("user", "assistant")[i % 2], "content": str(i)} for i in range(count)]
    control.post(CHAT, request_body(CHAT, "", **SHORT) | {"messages": messages})


def many_choices(control: Connection, n: int) -> None:
    control.post(COMPLETIONS, request_body(COMPLETIONS, [5] * 200, n=n, **SHORT))


def long_output(control: Connection, tokens: int) -> None:
    settings: Json = SHORT | {"max_tokens": tokens, "stop": ["no such text"]}
    control.post(CHAT, request_body(CHAT, "Go on.", **settings))


@contextmanager
def crowd(control: Connection, count: int) -> Iterator[list[socket.socket]]:
    """So many connections, each with a request that waits for the end of a pause."""
    control.post("/pause_generation")
    with ExitStack() as stack:
        clients = []
        for i in range(count):
            route = ROUTES[i % len(ROUTES)]
            body = request_body(route, [3 + i % 300] * 20, name=str(i), stream=i % 3 == 0, **SHORT)
            data = json.dumps(body)
            head = f"POST {route} HTTP/1.1\r\nConnection: close\r\nContent-Length: {len(data)}"
            client = stack.enter_context(socket.create_connection((control.host, control.port)))
            client.sendall(f"{head}\r\n\r\n{data}".encode())
            clients.append(client)
        wait_until(
            lambda: control.metrics()["vllm:num_requests_waiting"] == count,
            f"the server did not take {count} connections",
        )
        yield clients


def statuses(clients: list[socket.socket]) -> Counter[str]:
    """Reads every reply to its end."""
    heads = dict.fromkeys(clients, b"")
    with selectors.DefaultSelector() as selector:
        for client in clients:
            selector.register(client, selectors.EVENT_READ, client)
        while selector.get_map():
            for key, _ in selector.select():
                data = key.data.recv(1 << 16)
                heads[key.data] = (heads[key.data] + data)[: len(b"HTTP/1.1 200")]
                if not data:
                    selector.unregister(key.data)
    return Counter(head[-3:].decode() for head in heads.values())


def expect_all_served(clients: list[socket.socket]) -> None:
    if (found := statuses(clients)) != {"200": len(clients)}:
        raise BenchError(f"the replies have the statuses {dict(found)}")


def deep_queue(control: Connection, depth: int) -> None:
    with crowd(control, depth) as clients:
        control.post("/continue_generation")
        expect_all_served(clients)


def aborted_queue(control: Connection, depth: int) -> None:
    with crowd(control, depth) as clients:
        for i in range(depth):
            control.post("/abort_request", {"rid": str(i)})
        expect_all_served(clients)


Load = Callable[[Connection, int], None]
USUAL_SIZES: dict[Load, int] = {long_prompt: 2000, many_messages: 200, many_choices: 100}
USUAL_SIZES |= {long_output: 1000, deep_queue: 1000, aborted_queue: 1000}


def thread_seconds(pid: int) -> dict[str, float]:
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return {t.name: int((t / "schedstat").read_text().split()[0]) / 1e9 for t in tasks}


def measure(server: waybill.Server, load: Load, size: int) -> tuple[float, float]:
    """Seconds and MiB."""
    pid = server.process.pid
    with closing(Connection(server.url)) as control:

        def seconds() -> float:
            metrics, threads = control.metrics(), thread_seconds(pid)
            between = metrics["waybill:step_seconds_total"]
            between -= metrics["waybill:device_seconds_total"]
            return sum(threads.values()) - threads[step_thread] + between

        idle, resident = thread_seconds(pid), memory_mib(pid, "VmHWM")
        control.post(COMPLETIONS, {"prompt": [4] * 600, "max_tokens": 1})
        busy = thread_seconds(pid)
        step_thread = max(idle, key=lambda thread: busy[thread] - idle[thread])
        start = seconds()
        load(control, size)
        return seconds() - start, memory_mib(pid, "VmHWM") - resident


def time_health(server: waybill.Server, count: int) -> Json:
    """Probes by a new connection each time, from the first client's arrival to the last reply."""
    waits: list[float] = []
    ended = threading.Event()

    def probe() -> None:
        while not waits or not ended.wait(0.02):
            start = time.perf_counter()
            with closing(Connection(server.url)) as connection:
                connection.get("/health")
            waits.append(time.perf_counter() - start)

    with ThreadPoolExecutor(1) as pool, closing(Connection(server.url)) as control:
        probes = pool.submit(probe)
        try:
            deep_queue(control, count)
        finally:
            ended.set()
        probes.result()
    figures = {"connections_served": count, "health_probes": len(waits)}
    peak = round(memory_mib(server.process.pid, "VmHWM"))
    return figures | {"slowest_health_seconds": round(max(waits), 3), "peak_mib": peak}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add_program_flag(parser)
    add("--repeats", type=int, default=3)
    add("--scale", type=float, default=1, help="multiplies every size")
    add("--flags", default="", help="more for the server, such as a --chat-template")
    return parser.parse_args()


def report(**result: Any) -> None:
    print(json.dumps(result), flush=True)


def main(args: argparse.Namespace, scratch: Path) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    model = Path(shutil.copytree(ROOT / "models" / "sums", scratch / "model"))
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | TINY))
    flags = [str(model), "--load-format=dummy", "--device=cpu", "--threads=1"]
    flags += ["--max-total-tokens=65536", "--enable-return-routed-experts"]
    flags += shlex.split(args.flags)

    def least(load: Load, size: int) -> tuple[float, float]:
        results = []
        for _ in range(args.repeats):
            with running(args.program, flags, None) as server:
                results.append(measure(server, load, size))
        return min(seconds for seconds, _ in results), min(mib for _, mib in results)

    for load, usual in USUAL_SIZES.items():
        sizes = [round(usual * args.scale) * factor for factor in (1, 10)]
        seconds, mib = zip(*(least(load, size) for size in sizes), strict=True)
        report(
            load=load.__name__,
            sizes=sizes,
            seconds=[round(each, 4) for each in seconds],
            times=round(seconds[1] / seconds[0], 1),
            mib=[round(each, 1) for each in mib],
        )
    with running(args.program, flags, None) as server:
        report(**time_health(server, round(10_000 * args.scale)))


if __name__ == "__main__":
    try:
        with tempfile.TemporaryDirectory(prefix="waybill-scaling-") as folder:
            main(parse_arguments(), Path(folder))
    except BenchError as error:
        sys.exit(f"error: {error}")
