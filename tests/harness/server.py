"""Runs `waybill serve` for the length of a `with` block."""

import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any

import httpx
import waybill
from waybill.server import spawn

from harness.locations import program

if TYPE_CHECKING:
    import openai

PATIENCE_SECONDS = 600  # Ends a hung test. Long enough for a large model on a busy machine.


class Server(waybill.Server):
    """A running server: `url`, `process`, its `log`, and the clients `http` and `openai`."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        super().__init__(process)
        self.http = httpx.Client(timeout=PATIENCE_SECONDS, trust_env=False)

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

    def wait_until_healthy(self, timeout: float = PATIENCE_SECONDS) -> None:
        super().wait_until_healthy(timeout)
        self.http.base_url = self.url


@contextmanager
def serve(*args: str | int | PathLike, env: Mapping[str, str] | None = None) -> Iterator[Server]:
    """Starts `waybill serve ARGS --port 0`, with `env` added to the environment.

    An exception that leaves the block carries the server's log.
    """
    with Server(spawn([program(), "serve", *args, "--port", 0], env)) as server:
        try:
            server.wait_until_healthy()
            yield server
        finally:
            server.http.close()
