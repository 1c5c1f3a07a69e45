"""The programs of bench/ run, at sizes that show nothing else."""

import json
import subprocess
import sys

from harness import EMBEDDED_MODEL, ROOT, program

TINY = "--model", EMBEDDED_MODEL


def run(script, *flags):
    command = [sys.executable, ROOT / "bench" / script, "--program", program(), *map(str, flags)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_short_soak_equals_its_replays(device):
    flags = ["--seconds", 3, "--interval", 0.2, "--clients", 8, "--cases", 24]
    figures = json.loads(run("soak.py", "--device", device, "--most-growth", "inf", *flags))
    assert figures["whole rollouts equal to their replay"] > 0


def test_scaling_runs_every_load():
    *loads, health = map(
        json.loads, run("scaling.py", "--scale", 0.02, "--repeats", 1).splitlines()
    )
    assert [load["sizes"][1] // load["sizes"][0] for load in loads] == [10] * 6
    assert health["connections_served"] == 200


def test_rollouts_times_decoding_and_checks_every_trace():
    sizes = "--rollouts", 32, "--prompt-tokens", 8, "--new-tokens", 800
    flags = "--device=cpu", "--flags=--threads=1", "--no-baseline", "--json"
    figures = json.loads(run("rollouts.py", *TINY, *sizes, *flags))
    assert (figures["traces"], figures["rows"], len(figures["share_in_use"])) == (32, 807, 3)


def test_serving_costs_runs_each_kind_of_trace():
    load = "--load=--groups 2 --prompt-tokens 8 --max-tokens 8 --median-tokens 4 --vocabulary 384"
    printed = run("serving_costs.py", *TINY, "--flags=--device=cpu --threads=1", load, "--json")
    rows = [json.loads(line) for line in printed.splitlines()]
    assert [row["store"] for row in rows] == ["none", "unpadded", "padded"]
    assert len({row["output_tokens"] for row in rows}) == 1


def test_side_by_side_divides_the_peers_times_by_ours(tmp_path):
    times = {"ours": [2, 4, 8, 16], "floors": [1] * 4, "theirs": [4] * 4}
    (tmp_path / "times").write_text(json.dumps({"device": "H100", "scheme": "bf16"} | times))
    table = run("side_by_side.py", "--read", tmp_path / "times")
    assert "| **Speed-up** | **2.00** | **1.00** | **0.50** | **0.25** |" in table
