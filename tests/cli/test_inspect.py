"""`waybill inspect` tells from a config what `serve` would find."""

import re
import subprocess

import pytest
from harness import EMBEDDED_MODEL, ROOT, program, serve, shared_data

ERNIE = ROOT / "bench" / "shapes" / "ernie-4.5-21b-a3b"  # Holds only config.json.
UNITS = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


def inspect(*arguments) -> dict[str, str]:
    command = [program(), "inspect", *map(str, arguments)]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return dict(re.findall(r"(?m)^  (\S.*?)  +(.*)$", output))


def size(text: str) -> float:
    number, unit = text.split()[:2]
    return float(number) * UNITS[unit]


def test_the_parameters_are_the_published_number():
    rows = inspect(ERNIE, "--speculative-config", '{"method": "mtp"}')
    assert rows["parameters"] == "21,948,655,808"
    assert rows["experts"] == "6 of 64 for a token, and 2 shared; each 1536 wide"
    assert rows["cache"].endswith("at 58.0 KiB a token")  # 29 layers of 4 heads' K and V.


def test_ranks_share_the_experts_and_replicas_do_not():
    experts = 27 * 64 * 3 * 2560 * 1536 * 4.25 / 8
    alone, replicas, spread = (
        size(inspect(ERNIE, "-q", "w4afp8", *flags)["weights"])
        for flags in ([], ["--dp", 8], ["--ep-size", 8])
    )
    assert replicas == alone
    assert alone - spread == pytest.approx(experts * 7 / 8, rel=0.002)


def test_the_weights_are_those_that_serve_allocates(device):
    flags = ("--device", device, "-q", "wint4", "--max-model-len", 64)
    with serve(EMBEDDED_MODEL, *flags) as server:
        mebibytes = int(re.search(r"\((\d+) MiB\)", server.log)[1])
    assert mebibytes - 1 < size(inspect(EMBEDDED_MODEL, *flags)["weights"]) / 2**20 <= mebibytes


def test_a_published_config_names_its_scheme():
    rows = inspect(shared_data() / "configs" / "Qwen3-30B-A3B-FP8")
    assert rows["name"] == "block_wise_fp8"
    assert rows["routed experts"] == rows["dense layers"] == "e4m3 per block x e4m3 per group"
