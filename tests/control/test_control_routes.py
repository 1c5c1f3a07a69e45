"""Aborts, pauses and memory, in the words of each dialect."""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import quote

import pytest
from control.steering import (
    LOAD,
    fingerprint,
    from_disk,
    generate,
    generated_tokens,
    let_run,
    model_info,
    prompt,
    refusal,
    routes,
    scored_tokens,
    start,
    under_load,
    weights_b,
    write_checkpoint,
)
from harness import EMBEDDED_MODEL, serve
from safetensors.torch import save_file
from server.calls import error_of, metrics, open_choices, wait_until


def loads(server):
    (load,) = server.http.get("/v1/loads").json()["loads"]
    return load["num_running_reqs"], load["num_waiting_reqs"]


def endings(infos):
    return {info["finish_reason"]["type"] for info in infos}


def assert_holds_a_request_until(server, expected, *calls):
    """Each of the calls but the last must leave it waiting."""
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(fingerprint, server)
        for path, body in calls:
            wait_until(lambda: loads(server) == (0, 4))
            server.post("/flush_cache")  # By its end the step thread has seen the requests.
            assert server.http.get("/health_generate").status_code == 200
            assert not held.done()
            server.post(path, **body)
        assert held.result() == expected


@pytest.mark.parametrize(
    "path, body",
    [
        ("/abort_request", {"abort_all": True}),
        ("/v1/abort_requests", {"abort_all": True}),
        ("/pause_generation", {}),
        ("/pause?mode=abort", {}),
        ("/v1/pause", {}),
    ],
)
def test_an_abort_gives_the_output_so_far(server, a, path, body):
    with under_load(server) as load:
        assert "requests are running" in refusal(server, "/flush_cache")
        server.post(path, **body)
        infos = load.result()
    assert loads(server) == (0, 0)
    assert infos[-1]["finish_reason"] == {"type": "abort", "message": "Abort before prefill"}
    index, cut = next(
        (i, info)
        for i, info in enumerate(infos)
        if info["completion_tokens"] and info["finish_reason"]["type"] == "abort"
    )
    (whole,) = generate(a.server, [LOAD[index]], [cut["completion_tokens"]])
    assert (scored_tokens(cut), routes(cut)) == (scored_tokens(whole), routes(whole))


def test_an_abort_by_id_spares_the_others(server):
    server.post("/pause_generation")
    with ThreadPoolExecutor(1) as pool:
        load = pool.submit(generate, server, LOAD[:4], [4] * 4, rid=["x", "x1", "y", "z"])
        wait_until(lambda: open_choices(server) == 4)
        server.post("/abort_request", rid="x")
        server.post("/abort_request", rid="unknown")
        server.post("/v1/abort_requests", req_ids=["z"])
        wait_until(lambda: open_choices(server) == 2)
        server.post("/continue_generation")
        assert [info["completion_tokens"] for info in load.result()] == [0, 4, 4, 0]


@pytest.mark.parametrize("mode", ["retract", "keep", "wait"])
def test_a_pause_stops_the_steps_and_changes_no_bit(server, a, mode):
    with under_load(server) as load:
        for _ in range(2):
            assert server.post(f"/pause?mode={mode}&clear_cache=false") == {"status": "paused"}
        wait_until(lambda: (loads(server)[0] > 0) == (mode == "keep"))
        assert server.http.get("/v1/is_paused").json()["result"]["is_paused"]
        server.post("/reset_prefix_cache")
        if mode != "wait":
            assert server.post("/resume") == {"status": "resumed"}
            let_run(server)
    begun = [(LOAD[i], info) for i, info in enumerate(load.result()) if info["completion_tokens"]]
    if mode == "wait":
        assert endings(info for _, info in begun) == {"length"}
        assert len(begun) < len(LOAD)
    for ids, info in begun[:2]:
        (whole,) = generate(a.server, [ids], [info["completion_tokens"]])
        assert (scored_tokens(info), routes(info)) == (scored_tokens(whole), routes(whole))


def test_a_flush_empties_the_prefix_cache(server):
    def cached():
        return generate(server, [prompt(0)], [1])[0]["cached_tokens"]

    assert [cached(), cached()] == [0, 64]
    assert server.http.get("/flush_cache").json() == {"success": True, "message": ""}
    assert cached() == 0


SLEEPS = {
    "/release_memory_occupation": [
        ("/resume_memory_occupation", {"tags": ["weights"]}),
        ("/resume_memory_occupation", {"tags": ["kv_cache", "cuda_graph"]}),
    ],
    "/sleep?level=2": [("/wake_up?tags=kv_cache", {}), ("/wake_up?tags=weights", {})],
    "/v1/sleep?tags=weight%2Ckv_cache": [("/v1/wakeup", {"tags": "weight"}), ("/v1/wakeup", {})],
    "/pause_generation": [("/resume_memory_occupation", {}), ("/continue_generation", {})],
}


@pytest.mark.parametrize("sleep", SLEEPS)
def test_requests_wait_until_all_is_restored(server, a, sleep):
    assert fingerprint(server) == a.fingerprint
    server.post(sleep)
    assert_holds_a_request_until(server, a.fingerprint, *SLEEPS[sleep])


def test_a_hundred_cycles_of_doubled_calls_under_load_never_step_without_weights(server, a, b):
    fresh = {"A": a, "B": b}

    def twice(path, **body):
        for reply in [pool.submit(server.post, path, **body) for _ in range(2)]:
            reply.result()

    with under_load(server) as load, ThreadPoolExecutor(2) as pool:
        for cycle in range(100):
            version = "BA"[cycle // 10 % 2]
            folder = str(fresh[version].folder)
            twice("/release_memory_occupation")
            assert "restore it" in refusal(server, "/update_weights_from_disk", model_path=folder)
            twice("/resume_memory_occupation", tags=["weights"])
            if cycle % 10 == 0:  # Quantizing is most of this test's time.
                server.post("/update_weights_from_disk", model_path=folder, weight_version=version)
            else:
                twice("/weights/begin")
                server.post("/weights/commit", weight_version=version)
            twice("/resume_memory_occupation")
    infos = load.result()
    assert endings(infos) <= {"length", "abort"}
    index, info = max(enumerate(infos), key=lambda each: len(each[1]["weight_versions"]))
    tokens = scored_tokens(info)
    assert len(info["weight_versions"]) > 1
    for span in info["weight_versions"][:12]:
        so_far = LOAD[index] + [token for _, token in tokens[: span["start"]]]
        (same,) = generate(fresh[span["version"]].server, [so_far], [span["end"] - span["start"]])
        assert tokens[span["start"] : span["end"]] == scored_tokens(same)
    assert fingerprint(server) == a.fingerprint


def test_the_updates_of_prime_rl_and_miles(server, b):
    server.post("/pause?mode=keep&clear_cache=false")
    assert server.post("/update_weights", weight_dir=str(b.folder))["status"] == "ok"
    server.post("/resume")
    server.post("/begin_weight_update", selector="all")
    server.post("/end_weight_update")
    server.post("/post_process_weights")
    server.post("/update_weight_version", new_version="12")
    assert generate(server, [prompt(0)], [1])[0]["weight_version"] == "12"
    assert server.http.get("/get_weight_version").json()["weight_version"] == "12"
    assert fingerprint(server) == b.fingerprint


# Joins a group without NCCL, and tells when it is asked to wait for a broadcast.
STAND_IN_SIDECAR = """
import sys
sys.path.insert(0, sys.argv[3])
from waybill.sidecar.channel import Frame, serve
awaited = Frame({"error": "awaited"})
serve({"init_broadcaster": lambda _: None, "from_broadcaster": lambda _: awaited})
"""


def test_after_joining_a_broadcast_a_folder_of_weights_is_still_read(b, tmp_path):
    python = tmp_path / "python"
    python.write_text(f"#!{sys.executable}{STAND_IN_SIDECAR}")
    python.chmod(0o755)
    (tmp_path / "STABLE").touch()
    with serve("--device", "cpu", env={"WAYBILL_PYTHON": str(python)}) as server:
        server.post("/init_broadcaster")
        for markers in str(tmp_path), str(tmp_path / "on another host"), None:
            assert "awaited" in refusal(server, "/update_weights", weight_dir=markers)
        assert server.post("/update_weights", weight_dir=str(b.folder))["weight_version"] == "1"


def test_fastdeploy_reloads_the_models_own_folder(device, a, b, tmp_path):
    file = write_checkpoint(tmp_path / "model", weights_b()) / "model.safetensors"
    with start(file.parent, device) as server:
        reply = json.loads(refusal(server, "/v1/update_weights"))
        assert (reply["status"], reply["result"]) == ("error", None)
        assert "/v1/pause" in reply["error_message"]

        assert "msg" in server.http.get("/clear_load_weight").json()
        file.unlink()
        assert server.http.get("/update_model_weight").status_code == 400
        assert fingerprint(server) == b.fingerprint

        server.http.get("/clear_load_weight")
        file.symlink_to(a.folder / file.name)
        assert "msg" in server.http.get("/update_model_weight").json()
        assert fingerprint(server) == a.fingerprint

        server.post("/v1/pause")
        file.unlink()
        save_file(weights_b(), file)
        reply = server.post("/v1/update_weights", version="5", verify_checksum=True)
        assert (reply["status"], reply["error_message"]) == ("success", None)
        assert (reply["result"]["version"], reply["result"]["is_paused"]) == ("5", True)
        assert_holds_a_request_until(server, b.fingerprint, ("/v1/resume", {}))


def test_bad_control_calls_are_refused_and_do_nothing(server, a):
    for path, body, words in [
        ("/pause_generation", {"mode": "later"}, "use abort, retract"),
        ("/pause_generation", {"mode": 3}, "must be a string"),
        ("/release_memory_occupation", {"tags": ["weights", "all"]}, "use weights, kv_cache"),
        ("/v1/sleep", {"tags": "everything"}, "use weights, kv_cache"),
        ("/abort_request", {"rid": ""}, "abort_all"),
        ("/v1/abort_requests", {}, "abort_all"),
        ("/update_weights_from_disk", {}, "model_path is missing"),
        ("/update_weights", {"weight_dir": "a\0b"}, "must name a checkpoint"),
        ("/update_weight_version", {"new_version": "v" * 201}, "200 bytes"),
        ("/end_weight_update", {}, "no weight update is open"),
        ("/weights_checker", {}, "not supported"),
        ("/pull_weights", {}, "not supported"),
    ]:
        assert words in refusal(server, path, **body), path
    for header in ("Origin", "Sec-Fetch-Site", "User-Agent"):
        response = server.http.get("/clear_load_weight", headers={header: "Mozilla/5.0"})
        assert "browser" in error_of(response, 403)["message"]
    assert fingerprint(server) == a.fingerprint


def test_the_server_describes_itself_as_trainers_expect(server, layout):
    info = server.http.get("/get_server_info").json()
    ranks = 2 if layout else 1
    expected = {
        "host": "127.0.0.1",
        "port": server.http.base_url.port,
        "served_model_name": str(EMBEDDED_MODEL),
        "num_gpus": ranks,
        "dp_size": ranks,
        "ep_size": ranks,
        "tp_size": 1,
        "pp_size": 1,
        "nnodes": 1,
        "node_rank": 0,
        "enable_memory_saver": False,
        "enable_return_routed_experts": True,
        "max_total_num_tokens": 4096 * ranks,
    }
    assert info.items() >= expected.items()
    assert server.http.get("/version").status_code == 404
    assert any(name.startswith("vllm:cache_config_info") for name in metrics(server))


def test_keys_and_the_weights_root(b, tmp_path):
    root = tmp_path / "root"
    inside = write_checkpoint(root / "step", weights_b())
    write_checkpoint(tmp_path / "root2", weights_b())
    (root / "link").symlink_to(tmp_path / "root2")
    keys = ["--api-key", "user-secret", "--admin-api-key", "admin-secret"]
    with serve("--device", "cpu", "--weights-root", root, "--enable-memory-saver", *keys) as server:
        assert server.http.get("/v1/models").status_code == 401
        info = server.http.get("/server_info")
        assert info.json()["enable_memory_saver"]
        assert "secret" not in info.text
        for path in (tmp_path / "root2", root / ".." / "root2", "../root2", "link", "absent"):
            reply = refusal(server, "/update_weights_from_disk", model_path=str(path))
            assert "within --weights-root" in reply
        assert from_disk(server, inside)["weight_version"] == "1"
        assert from_disk(server, inside.relative_to(root))["weight_version"] == "2"
        root.rename(tmp_path / "moved")
        reply = refusal(server, "/update_weights_from_disk", model_path="step")
        assert "within --weights-root" in reply


def test_a_shutdown_answers_the_requests_that_a_release_holds():
    with serve("--device", "cpu") as server, ThreadPoolExecutor(1) as pool:
        server.post("/release_memory_occupation")
        held = pool.submit(server.post, "/generate", input_ids=[1])
        wait_until(lambda: open_choices(server) == 1)
        assert generated_tokens(server) == 0
        assert model_info(server)[0] == "0"
        assert server.stop() == 0
        assert held.result()["meta_info"]["finish_reason"]["type"] == "abort"


@pytest.mark.parametrize("route", ["/workers", "/add_worker"])
def test_it_registers_with_either_router_once_that_is_up(route):
    calls = []

    class Router(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            taken = len(calls) >= 2 and self.path.startswith(route)
            calls.append((self.path, body) if taken else None)
            self.send_response(202 if taken else 404)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Router) as router:
        threading.Thread(target=router.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{router.server_port}/"
        with serve("--device", "cpu", "--router-url", url, env={"no_proxy": "*"}) as server:
            wait_until(lambda: "registered with the router" in server.log)
        router.shutdown()
    expected = {
        "/workers": (route, {"url": server.url, "worker_type": "regular"}),
        "/add_worker": (f"{route}?url={quote(server.url, safe='')}", {}),
    }
    assert [call for call in calls if call] == [expected[route]]
