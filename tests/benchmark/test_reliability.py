"""The soak and the scaling benchmark run, at sizes that show nothing else."""

import json
import subprocess
import sys

from harness import ROOT, program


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
