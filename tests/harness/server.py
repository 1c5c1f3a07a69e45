"""Runs `waybill serve` for the length of a `with` block."""

import re
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from os import PathLike, environ
from typing import TYPE_CHECKING, Any

import httpx

from harness.locations import program

if TYPE_CHECKING:
    import openai

PATIENCE_SECONDS = 600  # Ends a hung test. Long enough for a large model on a busy machine.


class Server:
    """A running server: `url`, `process`, its `log`, and the clients `http` and `openai`."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.process = process
        self.url = ""
        self.http = httpx.Client(timeout=PATIENCE_SECONDS, trust_env=False)
        self._lines: list[str] = []
        self._listening_or_gone = threading.Event()
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()

    @property
    def log(self) -> str:
        return "".join(self._lines)

    @cached_property
    def openai(self) -> "openai.OpenAI":
        import openai

        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="none", max_retries=0, http_client=self.http
        )

    def post(self, path: str, **body: Any) -> Any:
        """The JSON reply to a request that must succeed."""
        response = self.http.post(path, json=body)
        assert response.status_code == 200, f"{response.status_code}: {response.text}"
        return response.json()

    def wait_until_healthy(self) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        self._listening_or_gone.wait(PATIENCE_SECONDS)
        self.http.base_url = self.url
        while not (self.url and self._is_healthy()):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError(f"the server did not start (exit {self.process.returncode})")
            time.sleep(0.05)

    def stop(self) -> int:
        """Sends SIGTERM and returns the exit status. The log is then whole."""
        self.process.terminate()
        try:
            self.process.wait(60)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self._reader.join()
        return self.process.returncode

    def _is_healthy(self) -> bool:
        try:
            return self.http.get("/health").status_code == 200
        except httpx.TransportError:
            return False

    def _read_log(self) -> None:
        with self.process.stderr as stream:
            for line in stream:
                self._lines.append(line)
                if found := re.search(r"listening on (http://\S+:\d+)", line):
                    self.url = found[1]
                    self._listening_or_gone.set()
        self._listening_or_gone.set()


@contextmanager
def serve(*args: str | int | PathLike, env: Mapping[str, str] | None = None) -> Iterator[Server]:
    """Starts `waybill serve ARGS --port 0`, with `env` added to the environment.

    An exception that leaves the block carries the server's log.
    """
    server = Server(
        subprocess.Popen(
            [program(), "serve", *map(str, args), "--port", "0"],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env={**environ, **(env or {})},
            encoding="utf-8",
            errors="replace",
        )
    )
    try:
        server.wait_until_healthy()
        yield server
    except Exception as error:
        error.add_note(f"The server's log:\n{server.log}")
        raise
    finally:
        server.http.close()
        server.stop()
