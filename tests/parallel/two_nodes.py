"""Two nodes of two ranks, each in its own network namespace. Runs as root of the first."""

import base64
import json
import math
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager

import httpx
import numpy as np
from harness import serve
from parallel.launching import (
    EXIT_SECONDS,
    MODEL_FLAGS,
    RETURNED_TRACES,
    greedy_tokens,
    open_request,
    roll_out,
    roll_out_all,
    start,
)
from server.calls import wait_until

HIDDEN, SCALE_BYTES, TOP_K, EXPERTS = 128, 4, 3, 8  # Of the embedded model under w4afp8.
MOE_LAYERS, STEP_ROWS = 3, 512
SOURCE_BYTES, SLAB_HEADER = 2, 16
PACKET_HEADER = 14 + 20 + 32  # Ethernet, IP, and TCP with timestamps.
ADDRESSES = ["10.0.0.1", "10.0.0.2"]
TIMEOUT = 6
# For unshare. UCX looks for devices in /sys, which shows those of the namespace that mounted it.
NEW_NETWORK = ["--net", "--mount", "sh", "-c", 'mount -t sysfs none /sys && exec "$@"', "sh"]
FLAGS = ["--device", "cpu", "--threads", 1, *MODEL_FLAGS, *RETURNED_TRACES]


def ip(words: str, under: tuple[str, ...] = ()) -> str:
    return subprocess.check_output([*under, "ip", *words.split()], text=True)


@contextmanager
def second_namespace() -> Iterator[tuple[str, ...]]:
    """Yields what to put before a command to run it there."""
    holding = ["unshare", *NEW_NETWORK, "sh", "-c", "echo && exec cat"]
    with subprocess.Popen(holding, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        there = ("nsenter", "--target", str(holder.pid), "--net", "--mount")
        ip(f"link add name wire type veth peer name wire netns {holder.pid}")
        for address, under in zip(ADDRESSES, ((), there), strict=True):
            ip("link set lo up", under)
            ip(f"address add {address}/24 dev wire", under)
            ip("link set wire mtu 9000 up", under)
        yield there


def link_counters() -> np.ndarray:
    """Bytes and packets."""
    link = json.loads(ip("-json -statistics link show wire"))[0]["stats64"]
    return np.array([link["rx"][key] + link["tx"][key] for key in ("bytes", "packets")])


def slab_bytes(urls: list[str]) -> int:
    texts = (httpx.get(url + "/metrics", trust_env=False).text for url in urls)
    return sum(int(float(text.split('{hop="rail"}')[1].split()[0])) for text in texts)


def check_bytes(urls: list[str]) -> None:
    """Of the first request: a long prompt on the node that has the lower half of the experts."""
    rows = 2000
    before = link_counters()
    ((_, _, trace),) = roll_out(urls[0], 99, size=rows, max_tokens=1, n=1)
    counted, packets = link_counters() - before
    routes = np.frombuffer(base64.b64decode(trace), np.int32).reshape(-1, TOP_K)
    slots = int((routes >= EXPERTS // 2).any(axis=1).sum())  # Of all layers.
    record = HIDDEN + SCALE_BYTES + 6 * TOP_K
    formula = slots * (record + 2 * HIDDEN)
    padding = slots * (16 * math.ceil((record + SOURCE_BYTES) / 16) - record)
    # In each step and layer, every rank sends its rail a slab of records and one of replies.
    headers = math.ceil(rows / STEP_ROWS) * MOE_LAYERS * len(urls) * 2 * SLAB_HEADER
    wait_until(lambda: slab_bytes(urls) == formula + padding + headers)
    rest = counted - formula - padding - headers - packets * PACKET_HEADER
    print(
        f"{counted} bytes on the link: {formula} by the formula for {slots} slots, {padding} of "
        f"sources and padding, {headers} of slab headers, {packets * PACKET_HEADER} for {packets} "
        f"packets, and {rest} of UCX's framing and the ranks' control messages"
    )
    assert rest > 0
    assert counted < 1.15 * formula


def main() -> None:
    with second_namespace() as there:
        with serve(*FLAGS) as one_rank:
            reference, greedy = roll_out_all([one_rank.url]), greedy_tokens(one_rank.url)
        command = ["multi_api_server", "--ports", "0,0", "--args", *FLAGS, "--ep-size", 4]
        command += ["--use-internode-ll-two-stage", "--ips", ",".join(ADDRESSES)]
        command += ["--rank-timeout", TIMEOUT]
        no_shared_memory = {"UCX_TLS": "tcp"}  # The namespaces have it in common.
        with (
            start(*command, env=no_shared_memory) as first,
            start(*command, "--host", ADDRESSES[1], env=no_shared_memory, under=there) as second,
        ):
            urls = first.urls(2) + second.urls(2)
            check_bytes(urls)
            assert roll_out_all(urls) == reference
            with open_request(urls[1], greedy) as endings:
                ip("link set wire down", there)
                cut = time.monotonic()
            assert "needs a restart" in endings[0]["message"]
            for node in (first, second):
                node.expect_exit(1, cut + TIMEOUT + EXIT_SECONDS)
                print(f"{time.monotonic() - cut:.1f} s after the cut: {node.error()}")


if __name__ == "__main__":
    main()
