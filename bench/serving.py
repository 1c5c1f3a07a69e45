"""Runs `waybill serve` for a benchmark."""

import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx

STOP_SECONDS = 120  # For the server to write its last traces.


class BenchError(Exception):
    """The run gave no result that can be trusted."""


@contextmanager
def serve(program: Path, arguments: list[str]) -> Iterator[str]:
    """Gives the URL of a healthy server, whose log goes to standard error."""
    command = [str(program), "serve", *arguments, "--port", "0"]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, errors="replace")
    try:
        assert process.stderr
        url = _find_url(process.stderr)
        threading.Thread(target=sys.stderr.writelines, args=[process.stderr], daemon=True).start()
        while httpx.get(f"{url}/health", timeout=None, trust_env=False).status_code != 200:
            time.sleep(0.1)
        yield url
    finally:
        _stop(process)


def _find_url(log: Iterable[str]) -> str:
    for line in log:
        sys.stderr.write(line)
        if found := re.search(r"listening on (http://\S+:\d+)", line):
            return found[1]
    raise BenchError("the server did not start; its log is above")


def _stop(process: subprocess.Popen[str]) -> None:
    process.terminate()
    try:
        process.wait(STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    if process.returncode != 0:
        raise BenchError(f"the server ended with status {process.returncode}; its log is above")
