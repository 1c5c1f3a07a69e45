"""Real clients from PyPI, and the calls that slime and prime-rl make around them."""

import asyncio
import base64
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import numpy as np
import pytest
import torch
import waybill
from harness import EMBEDDED_MODEL, serve
from server.calls import QUESTION, wait_until
from trainers import senders
from trainers.policies import PROMPTS, ROUTING, version

FLAGS = ["--enable-return-routed-experts", "--device", "cpu", "--threads", 1]
SLIME_SAMPLING = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": -1,
    "max_new_tokens": 8,
    "stop": None,
    "stop_token_ids": None,
    "skip_special_tokens": False,
    "no_stop_trim": True,
    "spaces_between_special_tokens": False,
}


@pytest.fixture(scope="module")
def server():
    # sglang-router drops `return_routed_experts`, so traces must come unasked.
    config = '{"enable_routing_replay": true, "routing_store_type": "response"}'
    with serve(*FLAGS, "--routing-replay-config", config, "--max-num-seqs", 2) as running:
        yield running


@pytest.fixture
def prime_server():
    flags = ["--routed-experts-format", "prime-rl", "--logprobs-mode", "processed_logprobs"]
    with serve(*FLAGS, *flags, "--served-model-name", "sums") as running:
        yield running


@pytest.fixture(scope="module")
def router(server):
    """sglang-router as slime starts it, with the server registered as slime does that."""
    pytest.importorskip("sglang_router")
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as two,
    ):
        port, metrics_port = one.getsockname()[1], two.getsockname()[1]
    command = [sys.executable, "-m", "sglang_router.launch_router", "--log-level=warn"]
    command += ["--host=127.0.0.1", f"--port={port}", "--disable-circuit-breaker"]
    command += ["--prometheus-host=127.0.0.1", f"--prometheus-port={metrics_port}"]
    command += ["--disable-health-check"]
    http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False)

    def workers():
        assert process.poll() is None
        with suppress(httpx.ConnectError):
            return http.get("/workers").json()["workers"]

    with http, subprocess.Popen(command) as process:
        try:
            wait_until(lambda: workers() == [])
            http.post("/workers", json={"url": server.url, "worker_type": "regular"})
            wait_until(lambda: [w["url"] for w in workers() if w["is_healthy"]] == [server.url])
            yield http
        finally:
            process.kill()


def slime_generate(http, tokens, **sampling):
    """The new tokens, and the reply's `meta_info`, whose trace is checked as slime does."""
    body = {"input_ids": tokens, "sampling_params": SLIME_SAMPLING | sampling}
    body |= {"return_logprob": True, "return_routed_experts": True}
    info = http.post("/generate", json=body).raise_for_status().json()["meta_info"]
    output = [triple[1] for triple in info["output_token_logprobs"]]
    if output or "routed_experts" in info:
        ids = np.frombuffer(base64.b64decode(info["routed_experts"]), np.int32)
        assert ids.size == (len(tokens + output) - 1) * ROUTING.num_layers * ROUTING.top_k
    return output, info


def test_slime_discovers_one_regular_engine_that_returns_routes(server):
    info = server.http.get("/server_info").json()
    assert (info["enable_return_routed_experts"], info["enable_memory_saver"]) == (True, False)
    assert (info.get("num_gpus") or info["tp_size"] * info["pp_size"]) == 1
    assert not info.get("encoder_only")
    assert info.get("disaggregation_mode") not in ("prefill", "decode")


def test_the_router_passes_rollouts_and_their_traces_on(server, router):
    routed, direct = (
        slime_generate(http, PROMPTS[0], temperature=0) for http in (router, server.http)
    )
    for key in "output_token_logprobs", "routed_experts", "weight_version", "finish_reason":
        assert routed[1][key] == direct[1][key]


def test_slime_aborts_until_idle_updates_from_disk_and_continues(server, router, policies):
    def load():
        (rank,) = server.http.get("/v1/loads?include=core").json()["loads"]
        return rank["num_running_reqs"], rank["num_waiting_reqs"]

    endless = {"max_new_tokens": 1900, "ignore_eos": True}
    with ThreadPoolExecutor(32) as pool:
        calls = [pool.submit(slime_generate, router, PROMPTS[0], **endless) for _ in range(32)]
        wait_until(lambda: sum(load()) + sum(call.done() for call in calls) == 32)
        server.post("/abort_request", abort_all=True)
        wait_until(lambda: load() == (0, 0))
        ended = [call.result() for call in calls]
    aborted = [output for output, info in ended if info["finish_reason"]["type"] == "abort"]
    assert [] in aborted  # One that was still waiting.

    with senders.paused_as_by_slime(server):
        folder = str(policies[1].folder)
        server.post("/update_weights_from_disk", model_path=folder, weight_version="41")
    _, info = slime_generate(router, PROMPTS[0] + max(aborted, key=len))
    assert (info["weight_version"], info["cached_tokens"], version(server)) == ("41", 0, "41")


def test_prime_rls_renderer_client_rolls_out_across_updates(prime_server, policies):
    server = prime_server
    renderers = pytest.importorskip("renderers")
    from openai import AsyncOpenAI
    from renderers.client import generate
    from transformers import AutoModelForCausalLM, AutoTokenizer

    renderer = renderers.DefaultRenderer(AutoTokenizer.from_pretrained(EMBEDDED_MODEL))

    async def roll_out():
        http = httpx.AsyncClient(trust_env=False)
        async with AsyncOpenAI(
            base_url=f"{server.url}/v1", api_key="EMPTY", http_client=http
        ) as api:
            sampling = {"temperature": 0, "max_tokens": 24, "cache_salt": "0"}
            return await generate(
                client=api,
                renderer=renderer,
                messages=QUESTION,
                model="sums",
                sampling_params=sampling,
            )

    def update_and_roll_out(policy):
        with senders.paused_as_by_prime_rl(server):
            server.post("/update_weights", weight_dir=str(policy.folder))
        return asyncio.run(roll_out())

    other, result = map(update_and_roll_out, reversed(policies))
    prompt = torch.tensor([result["prompt_ids"]])
    model = AutoModelForCausalLM.from_pretrained(EMBEDDED_MODEL, dtype=torch.float32)
    greedy = model.generate(prompt, do_sample=False, max_new_tokens=24)[0].tolist()
    assert result["prompt_ids"] + result["completion_ids"] == greedy
    with waybill.Client(server.url) as client:
        (own,) = client.generate([result["prompt_ids"]], routing=ROUTING, temperature=0)
    trace = waybill.trace_from_reply({"choices": [result | {"index": 0}]}, ROUTING)
    assert np.array_equal(trace, own.trace)
    assert bytes(other["routed_experts"]["data"]) != bytes(result["routed_experts"]["data"])
