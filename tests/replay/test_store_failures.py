"""Whatever happens to a store, a request ends either stored whole or with an error."""

import glob
import itertools
import os
import resource
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
import pytest
from harness import Server, program, serve
from replay.stores import LocalStore
from server.calls import COMPLETIONS, PROMPT, error_of, metrics, wait_until
from support.host import is_alive
from waybill.server import spawn

REQUEST = {"prompt": PROMPT, "max_tokens": 4, "temperature": 0}


def attempt(server, key):
    return server.http.post(COMPLETIONS, json=REQUEST | {"user": key})


def whole_trace(server, store):
    assert attempt(server, "first").status_code == 200
    return store.read("first")


def assert_whole(store, keys, trace):
    for key in keys:
        np.testing.assert_array_equal(store.read(key), trace, key)


@contextmanager
def load(server):
    """Four clients that repeat REQUEST under new keys. Yields each key's status so far."""
    statuses, keys, stop = {}, map("k{}".format, itertools.count()), threading.Event()

    def client():
        with suppress(httpx.TransportError):
            while not stop.is_set():
                key = next(keys)
                statuses[key] = attempt(server, key).status_code

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(client) for _ in range(4)]
        try:
            await_more(statuses, 200)
            yield statuses
        finally:
            stop.set()
    for finished in clients:
        finished.result()


def await_more(statuses, status):
    before = list(statuses.values()).count(status)
    wait_until(lambda: list(statuses.values()).count(status) >= before + 8)


def stored(statuses):
    return {key for key, status in statuses.items() if status == 200}


def sidecar_of(server) -> int:
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if int(stat.read_text().rpartition(")")[2].split()[1]) == server.process.pid:
                return int(stat.parent.name)
    pytest.fail("the server has no child")


def test_a_stall_stops_admission_but_no_running_sequence_and_shutdown_drains(redis):
    # The context leaves the first prompt 499 tokens, and each of the others 10.
    batch = {"prompt": [[5]] + [[5] * 490] * 500, "max_tokens": 499, "ignore_eos": True}
    flags = [*redis.flags(max_queued_bytes=1, retry_seconds=600), "--max-model-len", 500]
    with serve(*flags, "--max-num-seqs", 2, "--threads", 1) as server, ThreadPoolExecutor() as pool:
        redis.valkey.process.send_signal(signal.SIGSTOP)
        reply = pool.submit(server.post, COMPLETIONS, user="x", **batch)

        def at_rest():
            now = metrics(server)
            return now["fastdeploy:num_requests_running"] == 0 and now["waybill:traces_queued"] > 1

        wait_until(at_rest)
        assert metrics(server)["fastdeploy:num_requests_waiting"] > 0
        assert not reply.done()

        server.process.terminate()
        wait_until(lambda: "shutting down" in server.log)
        redis.valkey.process.send_signal(signal.SIGCONT)
        assert server.process.wait() == 0
        ended = [c["index"] for c in reply.result()["choices"] if c["finish_reason"] == "length"]
    assert ended[:2] == [0, 1]
    for key in ["x", *(f"x@{index}" for index in ended[1:])]:
        assert len(redis.read(key)) == 499


def test_a_restart_of_redis_within_the_retries_fails_nothing(redis):
    with serve(*redis.flags(retry_seconds=600), "--threads", 1) as server:
        trace = whole_trace(server, redis)
        with load(server) as statuses:
            redis.valkey.kill()
            wait_until(lambda: metrics(server)["waybill:trace_retries_total"] > 4)
            redis.valkey.start()
            await_more(statuses, 200)
    assert stored(statuses) == set(statuses)
    assert_whole(redis, statuses, trace)


def test_a_dead_or_full_redis_fails_requests_until_it_is_back(redis):
    with serve(*redis.flags(retry_seconds=0), "--threads", 1) as server:
        trace = whole_trace(server, redis)
        with load(server) as statuses:
            redis.valkey.kill()
            await_more(statuses, 500)
            redis.valkey.start()
            await_more(statuses, 200)
        redis.valkey.client.config_set("maxmemory", 1)
        assert "OOM" in error_of(attempt(server, "first"), 500)["message"]
        assert (
            metrics(server)["waybill:traces_failed_total"]
            == len(statuses) - len(stored(statuses)) + 1
        )
    assert set(statuses.values()) == {200, 500}
    assert_whole(redis, redis.keys() | stored(statuses) | {"first"}, trace)


def test_a_write_that_runs_out_of_room_leaves_nothing_and_spoils_nothing(local):
    with serve(*local.flags(retry_seconds=0, pad_to_max_len=True), "--threads", 1) as server:
        trace = whole_trace(server, local)
        limits = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (1000, limits[1]))
        for key in ("first", "lost"):
            assert "cannot write" in error_of(attempt(server, key), 500)["message"]
        assert not list((local.folder / ".tmp").iterdir())
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limits)
        assert attempt(server, "later").status_code == 200
    assert local.keys() == {"first", "later"}
    assert_whole(local, local.keys(), trace)


def test_a_full_disk_fails_requests_until_traces_are_deleted(tmp_path):
    mount = 'mount -t tmpfs -o size=512k none "$0" && exec "$@"'
    on_a_small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, tmp_path]
    if not shutil.which("unshare") or subprocess.run([*on_a_small_disk, "true"]).returncode:
        pytest.skip("this machine lets no user mount a tmpfs")
    flags = LocalStore(tmp_path).flags(retry_seconds=0, pad_to_max_len=True)
    command = [*on_a_small_disk, program(), "serve", *flags, "--threads", 1, "--port", 0]
    with Server(spawn(command, None)) as server, server.http:
        server.wait_until_healthy()
        disk = LocalStore(Path(f"/proc/{server.process.pid}/root{tmp_path}"))
        trace = whole_trace(server, disk)
        statuses = {key: attempt(server, key).status_code for key in map(str, range(12))}
        assert set(statuses.values()) == {200, 500}
        assert "No space left" in error_of(attempt(server, "first"), 500)["message"]
        assert disk.keys() == stored(statuses) | {"first"}
        assert not list((disk.folder / ".tmp").iterdir())
        disk.reader.delete("0")
        assert attempt(server, "later").status_code == 200
        assert_whole(disk, disk.keys(), trace)


def test_a_killed_sidecar_is_replaced_and_the_next_ends_with_the_server(rdma):
    with serve(*rdma.flags(), "--threads", 1) as server:
        trace = whole_trace(server, rdma)
        with load(server) as statuses:
            os.kill(sidecar_of(server), signal.SIGKILL)
            wait_until(lambda: "was ended by signal 9, and any traces" in server.log)
            # A reply on its way now may be for a trace that the dead sidecar held.
            await_more(statuses, 200)
            earlier = set(statuses)
            await_more(statuses, 200)
        assert stored(statuses) == set(statuses)
        later = set(statuses) - earlier
        assert_whole(rdma, later, trace)

        sidecar = sidecar_of(server)
        server.process.kill()
        wait_until(lambda: not is_alive(sidecar))
    assert not rdma.keys() & later


def test_a_server_killed_in_a_write_leaves_no_partial_folder(local):
    flags = local.flags(pad_to_max_len=True)
    with serve(*flags, "--threads", 1) as server, load(server) as statuses:
        while not glob.glob(".tmp/*/trace", root_dir=local.folder):
            assert server.process.poll() is None
        server.process.kill()
    assert stored(statuses) <= local.keys()

    def files(key):
        return {path.name: path.read_bytes() for path in (local.folder / key).iterdir()}

    whole = files(min(stored(statuses)))
    assert all(files(key) == whole for key in sorted(local.keys()))


def test_a_killed_server_leaves_no_partial_hash(redis):
    with serve(*redis.flags(), "--threads", 1) as server:
        trace = whole_trace(server, redis)
        with load(server) as statuses:
            server.process.kill()
    assert_whole(redis, redis.keys() | stored(statuses), trace)
