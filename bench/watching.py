"""A light HTTP client, and what Linux tells of a server's process."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from serving import BenchError, parse_metrics

PATIENCE_SECONDS = 600  # Outlasts a suspension of the whole run.


class Connection(HTTPConnection):
    """Kept alive, and opened again after `close`. It leaves the cores to the server."""

    def __init__(self, url: str) -> None:
        super().__init__(url.removeprefix("http://"), timeout=PATIENCE_SECONDS)

    def send_post(self, path: str, body: Any) -> None:
        self.request("POST", path, body if isinstance(body, bytes) else json.dumps(body).encode())

    def receive(self) -> tuple[int, bytes]:
        response = self.getresponse()
        return response.status, response.read()

    def post(self, path: str, body: Any = b"", status: int = 200) -> bytes:
        self.send_post(path, body)
        return self._expect(path, status)

    def get(self, path: str) -> bytes:
        self.request("GET", path)
        return self._expect(path, 200)

    def metrics(self) -> dict[str, float]:
        return parse_metrics(self.get("/metrics").decode())

    def _expect(self, path: str, expected: int) -> bytes:
        status, reply = self.receive()
        if status != expected:
            raise BenchError(f"{path} gave {status} instead of {expected}: {reply[:300]!r}")
        return reply


def wait_until(condition: Callable[[], bool], complaint: str, tries: int = 3000) -> None:
    """Counts tries, because a clock would run on while the processes are suspended."""
    for _ in range(tries):
        if condition():
            return
        time.sleep(0.01)
    raise BenchError(complaint)


def _with_ranks(pid: int) -> list[Path]:
    """The folders in /proc of a server and of the processes that it has launched."""
    found = [Path(f"/proc/{pid}")]
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # It has ended meanwhile.
            if f"\nPPid:\t{pid}\n".encode() in (process / "status").read_bytes():
                found.append(process)
    return found


def memory_mib(pid: int, *kinds: str) -> float:
    """The sum of those lines of each process's status, such as `RssAnon` or `VmHWM`."""
    status = "".join((process / "status").read_text() for process in _with_ranks(pid))
    lines = (line.split() for line in status.splitlines())
    return sum(int(words[1]) for words in lines if words[0].rstrip(":") in kinds) / 1024


def open_files(pid: int) -> int:
    return sum(len(list((process / "fd").iterdir())) for process in _with_ranks(pid))
