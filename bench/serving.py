"""Runs `waybill serve` for a benchmark, with the Python package of this clone."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "python"))

import waybill  # noqa: E402

BUILT_PROGRAM = ROOT / "build" / "release" / "bin" / "waybill"
BENCH = ROOT / "bench"
ERNIE_SHAPE = BENCH / "shapes" / "ernie-4.5-21b-a3b"


class BenchError(Exception):
    """The run gave no result that can be trusted."""


def add_program_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--program", "--waybill", type=Path, default=BUILT_PROGRAM, help="the waybill to run"
    )


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    """For a server with random weights of some model's shape."""
    add = parser.add_argument
    add("--model", type=Path, default=ERNIE_SHAPE, help="a folder that holds a config.json")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--quantization", default="w4afp8")
    add("--flags", default="", help="more of the server's, as --flags='--a --b'")


@contextmanager
def running(program: Path, arguments: list[str], echo: TextIO | None) -> Iterator[waybill.Server]:
    """A healthy server, which must end well. `echo` gets its log."""
    try:
        server = waybill.serve(*arguments, program=program, echo=echo)
    except waybill.ServerError as error:
        raise BenchError(error) from error
    try:
        yield server
    finally:
        status = server.stop()
        if status != 0 and not echo:
            print(server.log[-4000:], file=sys.stderr)
    if status != 0:
        raise BenchError(f"the server ended with status {status}; its log is above")


@contextmanager
def serve(program: Path, arguments: list[str]) -> Iterator[str]:
    """Gives the URL of a healthy server, whose log goes to standard error."""
    with running(program, arguments, sys.stderr) as server:
        yield server.url


def parse_metrics(text: str) -> dict[str, float]:
    """The values of /metrics by name, without their labels."""
    pairs = (line.rsplit(" ", 1) for line in text.splitlines() if line and line[0] != "#")
    return {name.partition("{")[0]: float(value) for name, value in pairs}
