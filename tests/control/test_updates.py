"""New weights give what a fresh start on them gives, and a bad update changes nothing."""

import json
import os
import shutil
import threading

import pytest
import torch
from control import steering
from control.steering import (
    LAST_TENSOR,
    LOAD,
    fingerprint,
    from_disk,
    generate,
    model_info,
    prompt,
    refusal,
    routes,
    scored_tokens,
    shared_batch,
    start,
    under_load,
    weights_b,
    write_checkpoint,
)
from dialects import ROUTES, read_choices, request_body
from harness import EMBEDDED_MODEL, replay_flags
from safetensors.torch import save
from server.calls import COMPLETIONS, SGLANG, VLLM

DISK = "/update_weights_from_disk"


def with_nan():
    tensors = weights_b()
    tensors[LAST_TENSOR][-1, -1] = torch.nan
    return tensors


@pytest.mark.parametrize("send", [from_disk, steering.by_shared_memory, steering.by_upload])
def test_b_and_then_a_equal_fresh_starts(server, layout, a, b, send):
    assert fingerprint(server) == a.fingerprint != b.fingerprint
    _, first_checksum = model_info(server)

    reply = send(server, b.folder, weight_version=7)
    assert (reply["weight_version"], reply["tensors_not_sent"]) == ("7", [])
    assert model_info(server) == ("7", reply["checksum"])
    assert reply["checksum"] != first_checksum
    if not layout:
        assert reply["checksum"] == model_info(b.server)[1]
    assert fingerprint(server) == b.fingerprint  # The same prompts, with no flush.

    assert send(server, a.folder)["checksum"] == first_checksum
    assert model_info(server) == ("8", first_checksum)
    assert fingerprint(server) == a.fingerprint


def test_no_route_finds_the_pages_of_the_old_weights(server, b):
    def scores(server):
        def ask(theme, route):
            body = request_body(route, prompt(theme), seed=1, max_tokens=4)
            (choice,) = read_choices(route, server.http.post(route, json=body).content)
            return choice.tokens, choice.logprobs

        return [ask(theme, route) for theme, route in enumerate(ROUTES)]

    before = scores(server)
    from_disk(server, b.folder)
    assert scores(server) == scores(b.server) != before


def test_replicas_all_take_an_update_and_have_the_checksum_of_one(device, b):
    if device == "cuda":
        pytest.skip("cuda: several ranks need several GPUs")
    with start(EMBEDDED_MODEL, device, "--dp-size", 2) as server, under_load(server):
        server.post("/pause_generation")
        assert from_disk(server, b.folder)["checksum"] == model_info(b.server)[1]
        server.post("/continue_generation")
        assert fingerprint(server) == b.fingerprint


def test_tensors_that_are_not_sent_are_named_and_keep_their_values(server, b, tmp_path):
    tensors = weights_b()
    draft = {name: tensors.pop(name) for name in list(tensors) if "mtp_" in name}
    reply = from_disk(server, write_checkpoint(tmp_path / "target", tensors))
    assert sorted(reply["tensors_not_sent"]) == sorted(draft)
    assert [each[:2] for each in fingerprint(server)] == [each[:2] for each in b.fingerprint]

    server.post("/release_memory_occupation")
    server.post("/resume_memory_occupation")
    server.post("/weights/begin")
    server.http.post("/weights/upload", content=save(draft)).raise_for_status()
    assert sorted(server.post("/weights/commit")["tensors_not_sent"]) == sorted(tensors)
    assert fingerprint(server) == b.fingerprint


def test_a_bad_checkpoint_leaves_a_serving_and_allows_a_retry(server, a, b, tmp_path):
    before = model_info(server)
    incomplete = weights_b()
    del incomplete[LAST_TENSOR]
    cut = write_checkpoint(tmp_path / "cut", weights_b())
    os.truncate(cut / "model.safetensors", 1 << 20)
    reshaped = weights_b() | {LAST_TENSOR: torch.zeros(128, 127)}
    for folder, words in [
        (write_checkpoint(tmp_path / "shape", reshaped), f"{LAST_TENSOR} has the shape"),
        (write_checkpoint(tmp_path / "nan", with_nan()), f"{LAST_TENSOR} holds a NaN"),
        (write_checkpoint(tmp_path / "incomplete", incomplete), f"lacks the tensor {LAST_TENSOR}"),
        (cut, "not a whole safetensors file"),
        (tmp_path / "absent", "has neither"),
    ]:
        reply = json.loads(refusal(server, DISK, model_path=str(folder), weight_version="bad"))
        assert reply["success"] is False
        assert words in reply["message"]
        assert model_info(server) == before
    assert fingerprint(server) == a.fingerprint
    from_disk(server, b.folder)
    assert fingerprint(server) == b.fingerprint


def test_nothing_of_an_update_is_served_before_its_commit_or_after_a_bad_put(server, a):
    before = model_info(server)
    with shared_batch(weights_b()) as batch:
        last = batch["tensors"][-1]
        assert "begin one" in refusal(server, "/weights/put", **batch)
        for change, words in [
            ({"tensors": [last | {"name": "model.nothing"}]}, "has no tensor"),
            ({"tensors": [last | {"shape": [1 << 62, 4]}]}, "has the shape"),
            ({"tensors": [last | {"dtype": "int8"}]}, "bfloat16"),
            ({"tensors": [last | {"offset": last["offset"] + 4}]}, "within its buffer"),
            ({"tensors": [last | {"offset": (1 << 64) - 2}]}, "within its buffer"),
            ({"tensors": [last | {"offset": 1}]}, "aligned"),
            ({"tensors": [last | {"offset": -2}]}, "tensors[0]"),
            ({"tensors": [last | {"buffer": 1}]}, "the batch lists 1"),
            ({"tensors": None}, "must be a list"),
            ({"buffers": [{"shared_memory": "unprefixed"}]}, "must start with waybill-"),
            ({"buffers": [{"shared_memory": "waybill-a/b"}]}, "hold no /"),
            ({"buffers": [{"cuda_ipc": "AAAA"}]}, "CUDA IPC handle"),
            ({"buffers": [{"payload": True}]}, "buffers[0]"),
        ]:
            server.post("/weights/begin")
            assert words in refusal(server, "/weights/put", **batch | change)
            refusal(server, "/weights/put", **batch)
            refusal(server, "/weights/commit")
        server.post("/weights/begin")
        server.post("/weights/put", **batch)
    assert fingerprint(server) == a.fingerprint
    server.http.post("/weights/upload?more=true", content=b"half").raise_for_status()
    assert "more would follow" in refusal(server, "/weights/commit")
    assert model_info(server) == before


def test_files_that_change_during_a_load_fail_it_and_after_it_do_nothing(server, a, b, tmp_path):
    for delay in (0, 0.002, 0.005, 0.01, 0.03):
        folder = shutil.copytree(b.folder, tmp_path / str(delay))
        cutter = threading.Timer(delay, os.truncate, [folder / "model.safetensors", 1 << 20])
        cutter.start()
        loaded = server.http.post(DISK, json={"model_path": str(folder)}).json()["success"]
        cutter.join()
        assert fingerprint(server) == (b if loaded else a).fingerprint
        from_disk(server, a.folder)
    folder = shutil.copytree(b.folder, tmp_path / "after")
    from_disk(server, folder)
    os.truncate(folder / "model.safetensors", 0)
    shutil.rmtree(folder)
    assert fingerprint(server) == b.fingerprint


@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_a_rollout_that_outlives_an_update_keeps_its_record(server, a, b, mode):
    with under_load(server) as load:
        server.post("/pause_generation", mode=mode)
        server.post("/flush_cache")
        from_disk(server, b.folder, weight_version="B")
        server.post("/continue_generation")
        steering.let_run(server)
    spanning = [(i, info) for i, info in enumerate(load.result()) if info["weight_versions"][1:]]
    assert spanning
    for index, info in spanning[:2]:
        ids, tokens, rows = LOAD[index], scored_tokens(info), routes(info)
        cut = info["weight_versions"][0]["end"]
        assert info["weight_version"] == "B"
        assert info["weight_versions"] == [
            {"version": "A", "start": 0, "end": cut},
            {"version": "B", "start": cut, "end": len(tokens)},
        ]
        (early,) = generate(a.server, [ids], [cut])
        assert tokens[:cut] == scored_tokens(early)
        kept = len(ids) + cut - 1
        assert rows[:kept] == routes(early)

        # The same seed at the same positions, so the random stream has gone on.
        so_far = ids + [token for _, token in tokens[:cut]]
        (late,) = generate(b.server, [so_far], [len(tokens) - cut])
        recomputed = (tokens[cut:], rows[kept:]) == (scored_tokens(late), routes(late)[kept:])
        assert recomputed == (mode == "retract")

        (again,) = generate(server, [so_far], [len(tokens) - cut])
        assert again["cached_tokens"] == 0
        assert (scored_tokens(again), routes(again)) == (scored_tokens(late), routes(late))


def test_every_dialect_and_the_stored_record_name_the_weights(device, b, tmp_path):
    spans = [{"version": "step 3", "start": 0, "end": 2}]
    settings = {"max_tokens": 2, "ignore_eos": True}
    with start(EMBEDDED_MODEL, device, *replay_flags(tmp_path)) as server:
        assert model_info(server)[0] == "0"
        from_disk(server, b.folder, weight_version="step 3")
        openai = server.post(COMPLETIONS, prompt=prompt(0), user="kept", **settings)
        vllm = server.post(VLLM, token_ids=prompt(0), sampling_params=settings)
    record = json.loads((tmp_path / ".meta" / "kept.json").read_text())
    for holder in (openai["choices"][0], vllm["choices"][0], record):
        assert holder["weight_versions"] == spans


def test_an_update_in_place_that_fails_part_way_gives_503_until_it_is_mended(
    device, layout, a, b, tmp_path
):
    with start(EMBEDDED_MODEL, device, *layout, "--weight-staging", "off") as server:
        refusal(server, DISK, model_path=str(tmp_path))
        assert fingerprint(server) == a.fingerprint  # It was refused before anything was written.

        with under_load(server) as load:
            refusal(server, DISK, model_path=str(write_checkpoint(tmp_path / "nan", with_nan())))
            assert load.result()[-1]["finish_reason"]["type"] == "abort"
        assert server.http.get("/health").status_code == 503
        assert server.http.post(SGLANG, json={"input_ids": [1]}).status_code == 503
        server.post("/weights/begin")
        assert "a failed one overwrote" in refusal(server, "/weights/commit")

        steering.by_shared_memory(server, b.folder)
        assert server.http.get("/health").status_code == 200
        assert fingerprint(server) == b.fingerprint
