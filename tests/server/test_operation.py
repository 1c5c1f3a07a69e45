"""Start-up, access, metrics and the settings that a checkpoint or a flag brings."""

import json
import os
import re
import shutil
import subprocess

import httpx
import pytest
from harness.locations import EMBEDDED_MODEL, program
from harness.server import serve
from server.calls import (
    CHAT,
    COMPLETIONS,
    PROMPT,
    QUESTION,
    SGLANG,
    VLLM,
    complete,
    connect,
    error_of,
    launch,
    metrics,
    raw_post,
)


def test_the_default_address_is_loopback(server):
    assert httpx.URL(server.url).host == "127.0.0.1"


def test_a_taken_port_is_named(server):
    port = str(httpx.URL(server.url).port)
    second = subprocess.run(
        [program(), "serve", "--port", port], capture_output=True, text=True, timeout=120
    )
    assert second.returncode > 0
    assert f"port {port}" in second.stderr


@pytest.mark.parametrize(("contents", "status"), [("{}", 200), ("broken", 503)])
def test_requests_wait_while_the_model_loads(tmp_path, contents, status):
    model = shutil.copytree(EMBEDDED_MODEL, tmp_path / "model")
    gate = model / "generation_config.json"
    gate.unlink()
    os.mkfifo(gate)  # Loading waits until it is written.
    with launch(model) as server, connect(server) as client:
        client.sendall(raw_post(COMPLETIONS, {"prompt": PROMPT, "max_tokens": 1}))
        assert "loading" in error_of(server.http.get("/health"), 503)["message"]
        gate.write_text(contents)
        assert client.recv(12) == f"HTTP/1.1 {status}".encode()


def test_the_key_guards_all_but_health_and_metrics():
    with serve("--api-key", "secret", "--metrics-port", 0) as server:
        routes = [("GET", "/v1/models"), ("POST", CHAT), ("POST", COMPLETIONS), ("GET", "/other")]
        routes += [("POST", SGLANG), ("POST", VLLM)]
        for key in (None, "secret", "Bearer", "Bearer secre", "Bearer secretsecret"):
            for method, path in routes:
                headers = {"Authorization": key} if key else {}
                error_of(server.http.request(method, path, headers=headers), 401)
        assert server.openai.with_options(api_key="secret").models.list().data

        second = re.search(r"metrics are also at (\S+)/metrics", server.log)[1]
        for url in (server.url, second):
            assert server.http.get(f"{url}/health").status_code == 200
            assert server.http.get(f"{url}/metrics").status_code == 200
        headers = {"Authorization": "Bearer secret"}
        error_of(server.http.get(f"{second}/v1/models", headers=headers), 404)
    assert "secret" not in server.log


def test_metrics_count_a_request(server):
    before = metrics(server)
    usage = server.post(COMPLETIONS, prompt=PROMPT, n=2, max_tokens=5, ignore_eos=True)["usage"]
    expected = {
        "fastdeploy:prompt_tokens_total": usage["prompt_tokens"],
        "fastdeploy:generation_tokens_total": 10,
        "fastdeploy:request_success_total": 2,
        "fastdeploy:time_to_first_token_seconds_count": 2,
        "fastdeploy:time_per_output_token_seconds_count": 2,
        "fastdeploy:e2e_request_latency_seconds_count": 2,
        "fastdeploy:request_queue_time_seconds_count": 2,
        # The second choice runs the prompt's last token again.
        "waybill:step_rows_total": usage["prompt_tokens"] + 1 + 8,
    }
    after = metrics(server)
    assert {name: after[name] - before[name] for name in expected} == expected


def test_metrics_have_what_prime_rl_reads(server):
    names = metrics(server)
    for name in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"):
        assert names[f'vllm:{name}{{engine="0",model_name="sums"}}'] == 0
    assert 'vllm:num_preemptions_total{engine="0",model_name="sums"}' in names
    (info,) = (name for name in names if name.startswith("vllm:cache_config_info"))
    assert re.search(r'kv_cache_size_tokens="[1-9]\d*"', info)


def test_tools_and_variables_reach_the_template_in_their_order(tokenizer):
    template = "{{ tools | tojson }}{{ greeting }}{{ messages[0].content }}"
    tools = [{"type": "function", "function": {"name": "add", "description": "Adds."}}]
    request = {"messages": QUESTION, "tools": tools, "chat_template_kwargs": {"greeting": "Hi"}}
    with serve("--chat-template", template) as server:
        reply = server.post(CHAT, **request, max_tokens=1, return_token_ids=True)
    expected = json.dumps(tools) + "Hi" + QUESTION[0]["content"]
    assert tokenizer.decode(reply["prompt_token_ids"]) == expected


@pytest.fixture(scope="module")
def dummy_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("config_alone")
    shutil.copy(EMBEDDED_MODEL / "config.json", folder)
    with serve(folder, "--load-format", "dummy", "--threads", 1) as running:
        yield running


def test_without_a_tokenizer_ids_are_served(dummy_server):
    choice = complete(dummy_server, prompt=[3, 4], max_tokens=4, ignore_eos=True, logprobs=1)
    assert (choice["text"], len(choice["token_ids"])) == ("", 4)
    assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]


def test_without_a_tokenizer_text_is_refused(dummy_server):
    post = dummy_server.http.post
    assert "token ids" in error_of(post(COMPLETIONS, json={"prompt": "a"}))["message"]
    assert "--chat-template" in error_of(post(CHAT, json={"messages": QUESTION}))["message"]
