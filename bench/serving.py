"""Runs `waybill serve` for a benchmark, with the Python package of this clone."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "python"))

import waybill


class BenchError(Exception):
    """The run gave no result that can be trusted."""


@contextmanager
def serve(program: Path, arguments: list[str]) -> Iterator[str]:
    """Gives the URL of a healthy server, whose log goes to standard error."""
    try:
        server = waybill.serve(*arguments, program=program, echo=sys.stderr)
    except waybill.ServerError as error:
        raise BenchError(error) from error
    try:
        yield server.url
    finally:
        status = server.stop()
    if status != 0:
        raise BenchError(f"the server ended with status {status}; its log is above")


def parse_metrics(text: str) -> dict[str, float]:
    """The values of /metrics by name, without their labels."""
    pairs = (line.rsplit(" ", 1) for line in text.splitlines() if line and line[0] != "#")
    return {name.partition("{")[0]: float(value) for name, value in pairs}
