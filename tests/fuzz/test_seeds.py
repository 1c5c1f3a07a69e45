"""Every fuzz target keeps its promises on its seeds and on what it has found before."""

import re
import subprocess
import sys

import pytest
from harness import ROOT, program

TARGETS = re.findall(r"^waybill_fuzzer\((\w+)", (ROOT / "fuzz/CMakeLists.txt").read_text(), re.M)


@pytest.mark.parametrize("target", TARGETS)
def test_a_fuzz_target_passes_its_seeds(target, tmp_path):
    subprocess.run([sys.executable, ROOT / "fuzz" / "seeds.py", target, tmp_path], check=True)
    seeds = sorted((tmp_path / "seeds").iterdir())
    command = [program(f"{target}_fuzzer"), *seeds]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr[-4000:]
    assert result.stderr.count("Running: ") == len(seeds) > 0
