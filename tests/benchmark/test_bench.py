"""`waybill bench` on the embedded model's shape. Times vary, so only their form is checked."""

import json
import socket
import subprocess

import pytest
from harness import program, serve
from server.calls import metrics

LOAD = ["--groups", 3, "--group-size", 4, "--concurrency", 5, "--prompt-tokens", 130]
LOAD += ["--median-tokens", 6, "--max-tokens", 40]


def bench(*args, status=0):
    result = subprocess.run([program(), "bench", *map(str, args)], capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result.stderr if status else result.stdout


def rows_of(*args):
    return [json.loads(line) for line in bench(*args, "--json").splitlines()]


@pytest.mark.parametrize(
    "flags", [[], ["--drafts", 2, "--group_size", 3, "--shared-tokens", 130, "-q", "w4afp8"]]
)
def test_step_runs_each_case_with_routing_spread(device, flags):
    cases = ["--batch", "1,8", "--context", 192, "--prefill", 100, "--repeats", 3]
    rows = rows_of("step", "--device", device, "--threads", 1, *cases, *flags)
    named = [(row["case"], row["tokens"], row["context"]) for row in rows]
    assert named == [("decode", 1, 192), ("decode", 8, 192), ("prefill", 100, 100)]
    for row in rows:
        assert row["tokens_per_second"] == pytest.approx(1e3 * row["tokens"] / row["ms"], 0.05, 1)
        assert 0.7 * row["if_uniform"] < row["experts_used"] <= 8
        assert row["shared_tokens"] == (128 if flags else 0)
        assert ("fp8_tflops" in row) == bool(flags)
        assert 0 < row["read_mb"] / row["read_gb_per_second"] < 1.01 * row["floor_ms"] + 0.01
    assert rows[0]["floor_ms"] <= rows[1]["floor_ms"] > 0


def test_experts_floor_is_the_longer_of_reading_and_multiplying(device):
    flags = ["--device", device, "--threads", 1, "--tokens", "1,8192", "--repeats", 1]
    one, many = rows_of("experts", *flags)
    assert (one["experts_used"], many["experts_used"], many["layers"]) == (3, 8, 3)
    weights = 3 * 128 * 128  # Of one expert, in models/sums/config.json.
    reading = 8 * weights * 2 / many["read_gb_per_second"] / 1e3
    multiplying = 8192 * 3 * weights * 2 / many["bf16_tflops"] / 1e6
    assert many["floor_us"] == pytest.approx(max(reading, multiplying), rel=0.01, abs=0.1)
    assert isinstance(many["us"], float)


def test_serve_counts_what_the_server_counts():
    with serve("--threads", 1, "--api-key", "secret") as server:
        flags = [server.url, *LOAD, "--api-key", "secret"]
        (result,) = rows_of("serve", *flags, "--vocabulary", 384)
        counted = metrics(server)
        assert result["output_tokens"] == counted["fastdeploy:generation_tokens_total"] > 12
        assert counted["fastdeploy:request_success_total"] == 12
        assert counted["fastdeploy:prefix_cache_token_num"] == 3 * 3 * 128
        assert 0 < result["first_token_ms_p50"] <= result["first_token_ms_p99"]
        assert result["between_tokens_ms_p50"] <= result["between_tokens_ms_p99"]

        table = bench("serve", *flags, "--vocabulary", 384, "--spread", 0)
        assert ["output_tokens", "72"] in [line.split() for line in table.splitlines()]
        assert "status 400" in bench("serve", *flags, status=1)


def test_serve_names_an_address_where_nothing_listens():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{bound.getsockname()[1]}"
        assert url in bench("serve", url, *LOAD, status=1)


@pytest.mark.parametrize(
    ("args", "status", "named"),
    [
        ([], 2, "step, experts or serve"),
        (["serve"], 2, "URL"),
        (["experts", "--tokens", "4,0"], 2, "--tokens"),
        (["step", "--context", 64, "--shared-tokens", 64], 1, "--context"),
        (["step", "--layers", 1], 1, "--layers"),
    ],
)
def test_bad_flags_are_named(args, status, named):
    assert named in bench(*args, status=status)
