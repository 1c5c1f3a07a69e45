"""The package's client, and its way to start a server."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import waybill
from harness import EMBEDDED_MODEL, ROOT, program
from server.calls import wait_until
from trainers.policies import PROMPTS, ROUTING
from transformers import AutoModelForCausalLM

SEEDED = {"max_new_tokens": 6, "ignore_eos": True, "sampling_seed": 3}
PACKAGE = {"PYTHONPATH": str(ROOT / "python")}


@pytest.fixture(scope="module")
def server(device):
    flags = ["--enable-return-routed-experts", "--api-key=key", "--max-total-tokens=8192"]
    with waybill.serve(*flags, "--device", device, "--threads", 1, program=program()) as running:
        yield running
    assert running.process.returncode == 0, running.log


@pytest.fixture
def client(server):
    with waybill.Client(server.url, api_key="key") as connected:
        yield connected
        connected.update_weights_from_disk(EMBEDDED_MODEL)


def outputs(client):
    return [(one.output, one.logprobs) for one in client.generate(PROMPTS, **SEEDED)]


def test_a_trainers_state_dict_goes_live_and_its_rollouts_replay(client, device, policies):
    model = AutoModelForCausalLM.from_pretrained(policies[1].folder, dtype=torch.float32).to(device)
    update = client.update_weights(model.state_dict(), version=7)
    assert update.transport == ("cuda_ipc" if device == "cuda" else "shared_memory")
    assert (update.version, update.tensors_not_sent) == ("7", [])
    assert update.checksum == client.model_info()["weight_checksum"]

    rollouts = client.generate(torch.tensor(PROMPTS[:2]), n=2, routing=ROUTING, **SEEDED)
    assert [one.prompt for one in rollouts] == [PROMPTS[0]] * 2 + [PROMPTS[1]] * 2
    for one in rollouts:
        assert (one.finish_reason, one.weight_versions) == (
            "length",
            [waybill.WeightSpan("7", 0, 6)],
        )
        tokens = torch.tensor(one.prompt + one.output, device=device)
        with torch.no_grad(), waybill.replay(model, one.trace) as routes:
            logits = model(tokens[None]).logits[0, -7:-1]
        trained = logits.log_softmax(-1).gather(-1, tokens[-6:, None])[:, 0]
        assert trained.tolist() == pytest.approx(one.logprobs, abs=0.1)
        assert waybill.overlap(one.trace, routes.own_routes()[0]).min() > 0.95
    assert client.update_weights_from_disk(policies[1].folder).checksum == update.checksum


def test_without_shared_memory_the_bytes_go_in_pieces(client, policies, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full)
    monkeypatch.setattr("waybill.updates._PIECE_BYTES", 700_001)
    # Pairs may come one at a time, and in any layout.
    pairs = ((n, t.mT.contiguous().mT if t.ndim > 1 else t) for n, t in policies[1].tensors.items())
    update = client.update_weights(pairs, bucket_bytes=2 << 20)
    assert update.transport == "bytes"
    assert client.update_weights_from_disk(policies[1].folder).checksum == update.checksum


def test_a_partial_update_names_what_it_left(client, policies):
    tensors = dict(policies[0].tensors)
    del tensors["model.norm.weight"]
    assert client.update_weights(tensors).tensors_not_sent == ["model.norm.weight"]


def test_rollouts_wait_out_a_pause_and_a_release(client):
    expected = outputs(client)
    client.flush_cache()
    client.pause("retract")
    client.release_memory()
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(outputs, client)
        client.restore_memory("weights")
        client.restore_memory("kv_cache")
        assert not held.done()
        client.resume()
        assert held.result() == expected


def test_the_async_client_agrees_and_aborts(server, client, policies):
    async def run():
        async with waybill.AsyncClient(server.url, api_key="key") as other:
            await other.update_weights(policies[1].tensors)
            rollouts = await asyncio.gather(*(other.generate([one], **SEEDED) for one in PROMPTS))
            endless = {"max_new_tokens": 1900, "ignore_eos": True, "routing": ROUTING}
            running = asyncio.create_task(other.generate(PROMPTS, n=64, **endless))
            while not (await asyncio.wait([running], timeout=0.1))[0]:
                await other.abort()
            return [(one.output, one.logprobs) for (one,) in rollouts], await running

    finished, aborted = asyncio.run(run())
    assert finished == outputs(client)
    assert aborted[-1].finish_reason == "abort"
    for one in aborted:
        assert not one.output or len(one.trace) == len(one.prompt + one.output) - 1


def test_errors_carry_the_servers_message(server, client):
    with pytest.raises(waybill.ServerError, match=r"400: .*max_tokens"):
        client.generate(PROMPTS, max_tokens=3)
    with pytest.raises(waybill.ServerError, match=r"400: .*absent"):
        client.update_weights_from_disk(ROOT / "absent")
    with pytest.raises(ValueError, match="put a single one in a list"):
        client.generate(PROMPTS[0])
    with pytest.raises(ValueError, match="no tensors"):
        client.update_weights({})
    with pytest.raises(ValueError, match="tensors on cpu take"):
        client.update_weights({"model.norm.weight": torch.ones(128)}, transport="cuda_ipc")
    with waybill.Client(server.url) as keyless, pytest.raises(waybill.ServerError, match="401"):
        keyless.generate(PROMPTS)


def test_a_server_that_cannot_start_says_why():
    with pytest.raises(waybill.ServerError, match=r"(?s)exit 2.*--no-such-flag"):
        waybill.serve("--no-such-flag", program=program())
    with pytest.raises(waybill.ServerError, match="no program"):
        waybill.serve(program=ROOT / "absent")


def test_a_server_outlives_the_thread_that_started_it_but_not_the_process():
    script = f"""
import concurrent.futures, time, waybill
with concurrent.futures.ThreadPoolExecutor() as pool:
    server = pool.submit(waybill.serve, "--device=cpu", program={str(program())!r}).result()
print(server.process.pid, server.url, flush=True)
time.sleep(600)
"""
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | PACKAGE) as trainer:
        try:
            pid, url = trainer.stdout.readline().decode().split()
            with waybill.Client(url) as client:
                assert len(outputs(client)) == len(PROMPTS)
        finally:
            trainer.send_signal(signal.SIGKILL)
    wait_until(lambda: not Path("/proc", pid, "exe").exists())


def test_the_manuals_loop_runs_as_printed(monkeypatch):
    manual = (ROOT / "docs" / "trainers.md").read_text()
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("PATH", str(program().parent), prepend=os.pathsep)
    names = {}
    exec(manual.partition("```python\n")[2].partition("```")[0], names)
    assert (names["update"].version, names["update"].tensors_not_sent) == ("1", [])


def test_the_grpo_example_trains_and_plots(tmp_path):
    plot = tmp_path / "plot.png"
    command = [sys.executable, ROOT / "examples" / "grpo.py", "--program", program()]
    command += ["--steps=3", "--plot", plot]
    result = subprocess.run(command, env=os.environ | PACKAGE, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    before, *steps, _ = map(json.loads, result.stdout.splitlines())
    assert before["held-out reward"] == pytest.approx(0.52, abs=0.08)  # The model's card.
    # The server keeps up with the trainer.
    assert [step["KL with replay"] < 3e-4 for step in steps] == [True] * 3
    assert plot.read_bytes().startswith(b"\x89PNG")
