"""Ranks as processes: they answer as one rank does, and end together."""

import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack

import numpy as np
import pytest
from harness import EMBEDDED_MODEL, read_trace, replay_flags, serve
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
from parallel.two_nodes import NEW_NETWORK
from server.calls import metrics, wait_until
from support.host import free_port

CPU = ["--device", "cpu", "--threads", 1, *MODEL_FLAGS, *RETURNED_TRACES]
SHARED = ["--enable-expert-parallel"]
TWO_STAGES = [*SHARED, "--use-internode-ll-two-stage"]
MTP = ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 2, "adaptive": false}']


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("traces")


@pytest.fixture(scope="module")
def one_rank(store):
    with serve(*CPU, *replay_flags(store)) as server:
        yield server


@pytest.fixture(scope="module")
def reference(one_rank):
    return roll_out_all([one_rank.url])


@pytest.fixture(scope="module")
def greedy(one_rank):
    return greedy_tokens(one_rank.url)


def test_fastdeploys_command_serves_rollouts_and_traces_on_eight_ranks(reference, one_rank, store):
    command = (
        "--args --tensor-parallel-size 1 --data-parallel-size 8 --enable-expert-parallel "
        "--use-internode-ll-two-stage --quantization w4afp8 --load-choices default"
    )
    ports = ["--num-servers", 8, "--ports", ",".join("0" * 8)]
    added = ["--model", EMBEDDED_MODEL, *RETURNED_TRACES, *replay_flags(store)]
    no_gpu = {"CUDA_VISIBLE_DEVICES": ""}
    with start("multi_api_server", *ports, *command.split(), *added, env=no_gpu) as node:
        urls = node.urls(8)
        assert len(set(urls)) == 8
        assert roll_out_all(urls) == reference
        for url, name in ((one_rank.url, "one"), (urls[5], "eight")):
            roll_out(url, 9, n=1, request_id=name)
        np.testing.assert_array_equal(read_trace(store, "eight"), read_trace(store, "one"))
        assert node.stop() == 0


@pytest.mark.parametrize("flags", [[], [*TWO_STAGES, *MTP]], ids=["replicas", "experts"])
def test_one_port_balances_over_two_launchers(reference, flags):
    layout = ["-dp", 4, "--ranks-per-node", 2, "--rendezvous-port", free_port(), *CPU, *flags]
    with (
        start("serve", "--node-rank", 1, *layout) as second,
        serve("--node-rank", 0, *layout) as front,
    ):
        for _ in range(2):
            assert roll_out_all([front.url]) == reference

        def chosen():
            now = metrics(front)
            counts = [value for name, value in now.items() if "expert_tokens_total{" in name]
            return len(counts), sum(counts) / now["waybill:step_rows_total"]

        wait_until(lambda: chosen() == (3 * 8, 3 * 3))
        now = metrics(front)
        assert now["fastdeploy:prefix_cache_token_num"] == 8 * 64
        for hop in ("rail", "node"):
            assert (now.get(f'waybill:exchange_bytes_total{{hop="{hop}"}}', 0) > 0) == bool(flags)
        assert (now["fastdeploy:spec_decode_num_draft_tokens_total"] > 0) == bool(flags)
        assert front.stop() == 0
        second.expect_exit(0, time.monotonic() + EXIT_SECONDS)


@pytest.mark.parametrize("ending", ["stop", "kill a rank"])
def test_four_nccl_processes_as_two_nodes_equal_one_rank(device, ending):
    if device != "cuda":
        pytest.skip("NCCL needs a GPU")
    flags = ["--device", "cuda", *MODEL_FLAGS, *RETURNED_TRACES, "--max-num-seqs", 8]
    flags += ["--max-num-batched-tokens", 128]
    with serve(*flags) as server:
        expected = roll_out_all([server.url])
        greedy = greedy_tokens(server.url)
    flags += ["-dp", 4, "--ranks-per-node", 2, *TWO_STAGES, "--rank-timeout", 120]
    flags += MTP if ending == "stop" else []
    one_card = {"NCCL_HOSTID": "host{rank}", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}
    with start("serve", "--port", 0, *flags, env=one_card) as node:
        (url,) = node.urls(1)
        assert roll_out_all([url]) == expected
        assert roll_out(url, 0) == expected[0]  # While three ranks are idle.
        gpus = subprocess.check_output(["nvidia-smi", "--list-gpus"]).count(b"GPU ")
        assert node.log.count("4 ranks share") == (gpus < 4)
        if ending == "stop":
            assert node.stop() == 0
            return
        with open_request(url, greedy) as endings:
            os.kill(node.pids()[2], signal.SIGKILL)
            deadline = time.monotonic() + EXIT_SECONDS
        node.expect_exit(1, deadline)
        assert "needs a restart" in endings[0]["message"]


@pytest.mark.parametrize("victim", [0, 1, 2, "launcher"])
@pytest.mark.parametrize(
    "sent", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM], ids=lambda sent: sent.name
)
def test_a_signal_to_any_process_ends_them_all(greedy, sent, victim):
    timeout = 3 if sent == signal.SIGSTOP else 30
    with start("serve", "--port", 0, "-dp", 3, *SHARED, *CPU, "--rank-timeout", timeout) as node:
        with open_request(node.urls(1)[0], greedy) as endings:
            os.kill(node.process.pid if victim == "launcher" else node.pids()[victim], sent)
            deadline = time.monotonic() + EXIT_SECONDS + (timeout if sent == signal.SIGSTOP else 0)
        if sent == signal.SIGTERM:
            node.expect_exit(0, deadline)
            assert {ending["finish_reason"] for ending in endings} == {"abort"}
        elif (sent, victim) == (signal.SIGKILL, "launcher"):
            node.expect_exit(-sent, deadline)
        else:
            node.expect_exit(1, deadline)
            assert ("launcher" if victim == "launcher" else f"rank {victim} ") in node.error()
            if victim != 0:  # Which has the port.
                assert "needs a restart" in endings[0]["message"]


@pytest.mark.parametrize(
    ("odd", "named"),
    [
        (["--max-dispatch-tokens", 8], "--max-dispatch-tokens is 8 on rank 1 but 1024 on rank 0"),
        (["--rank-timeout", 9], "--rank-timeout is 9 on rank 1 but 30 on rank 0"),
        (["-dp", 3], "--data-parallel-size is 3 on rank 1 but 2 on rank 0"),
    ],
)
def test_nodes_that_differ_are_both_refused(odd, named):
    layout = ["--port", 0, "-dp", 2, "--ranks-per-node", 1, "--rendezvous-port", free_port(), *CPU]
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(start("serve", *layout, "--node-rank", rank, *flags))
            for rank, flags in enumerate([[], odd])
        ]
        for node in nodes:
            node.expect_exit(1, float("inf"))
            assert named in node.error()


def test_two_nodes_in_network_namespaces():
    sandbox = ["unshare", "--user", "--map-root-user", *NEW_NETWORK]
    trial = [*sandbox, "sh", "-c", "ip link add name one type veth peer name two && nsenter -V"]
    tried = subprocess.run(["env", *trial], capture_output=True, text=True)
    if tried.returncode != 0:
        pytest.skip(f"cannot link network namespaces here: {tried.stderr.strip()}")
    subprocess.run(
        [*sandbox, sys.executable, "-m", "parallel.two_nodes"],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        check=True,
    )
