"""Times `waybill bench step` and the stock PyTorch step in turn, on one card, and compares them."""

import argparse
import json
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from serving import BENCH, ERNIE_SHAPE, add_program_flag

CASES = ["Batch 1", "Batch 32", "Batch 256", "Prefill of 8,192"]
PEERS = {"w4afp8": "fp8", "bf16": "bf16"}  # Each scheme, and PyTorch's experts against it.


@dataclass(frozen=True)
class Comparison:
    """Times in ms, for each of CASES."""

    device: str
    scheme: str
    ours: list[float]
    floors: list[float]
    theirs: list[float]


def rows_of(*command: object) -> list[dict[str, Any]]:
    words = [str(word) for word in (*command, "--json")]
    run = subprocess.run(words, stdout=subprocess.PIPE, check=True)
    return [json.loads(line) for line in run.stdout.splitlines()]


def compare(program: Path, scheme: str) -> Comparison:
    flags = "--device=cuda", "-q", scheme, "--repeats=15"
    ours = rows_of(program, "bench", "step", ERNIE_SHAPE, *flags)
    theirs = rows_of(sys.executable, BENCH / "torch_step.py", "--experts", PEERS[scheme])
    return Comparison(
        device=theirs[0]["device"],
        scheme=scheme,
        ours=[row["ms"] for row in ours],
        floors=[row["floor_ms"] for row in ours],
        theirs=[row["ms"] for row in theirs],
    )


def table(comparisons: list[Comparison]) -> str:
    lines = [[comparisons[0].device, *CASES], ["---", *["---:"] * len(CASES)]]
    for each in comparisons:
        ratios = [theirs / ours for theirs, ours in zip(each.theirs, each.ours, strict=True)]
        for name, values in (
            (f"waybill, `{each.scheme}`", each.ours),
            ("Its floor", each.floors),
            (f"PyTorch, {PEERS[each.scheme]} experts", each.theirs),
        ):
            lines.append([name, *(f"{value:.2f}" for value in values)])
        lines.append(["**Speed-up**", *(f"**{ratio:.2f}**" for ratio in ratios)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot(comparisons: list[Comparison], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "waybill", "font.size": 9})
    figure, panels = plt.subplots(
        1, len(CASES), figsize=(9, 2.4), sharey=True, layout="constrained"
    )
    names = [
        name
        for each in comparisons
        for name in (f"waybill, {each.scheme}", f"PyTorch, {PEERS[each.scheme]} experts")
    ]
    for case, panel in enumerate(panels):
        times = [series[case] for each in comparisons for series in (each.ours, each.theirs)]
        bars = panel.barh(names, times, color=["#1f6fb2", "#b8b8b8"])
        panel.bar_label(bars, fmt="%.3g", padding=2)
        floors = [each.floors[case] for each in comparisons]
        panel.plot(floors, names[::2], "w|", markersize=20, markeredgewidth=1.5)
        panel.set(title=CASES[case], xlim=(0, 1.2 * max(times)), xticks=[])
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel(f"ms a step, {comparisons[0].device}. A white line is the floor.", fontsize=9)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_program_flag(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object a line")
    parser.add_argument(
        "--read", type=Path, help="take the times from such output, and run nothing"
    )
    parser.add_argument("--plot", type=Path, help="draw them in this .svg or .png file")
    args = parser.parse_args()
    if args.read:
        comparisons = [Comparison(**json.loads(x)) for x in args.read.read_text().splitlines()]
    else:
        comparisons = [compare(args.program, scheme) for scheme in PEERS]
    lines = [json.dumps(asdict(each)) for each in comparisons]
    print("\n".join(lines) if args.json else table(comparisons))
    if args.plot:
        plot(comparisons, args.plot)


if __name__ == "__main__":
    try:
        main()
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"side_by_side.py: {error}")
