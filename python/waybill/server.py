"""Starts and stops `waybill serve` from a training script."""

import ctypes
import os
import re
import shutil
import signal
import subprocess
import threading
import time
import urllib.request
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Self, TextIO

from waybill.program import default_program, environment

_SECONDS_TO_STOP = 120  # For the server to write its last traces.
_LOG_LINES = 100_000
_PR_SET_PDEATHSIG = 1


class ServerError(RuntimeError):
    """The server did not start, could not be reached, or refused a call."""


class Server:
    """A `waybill serve` process, which the end of a `with` block stops. `serve` makes one."""

    def __init__(self, process: subprocess.Popen[str], echo: TextIO | None = None) -> None:
        self.process = process
        self.url = ""
        self._echo = echo
        self._lines: deque[str] = deque(maxlen=_LOG_LINES)
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.stop()
        if isinstance(error, Exception) and not self._echo:
            error.add_note(f"The server's log:\n{self.log}")

    @property
    def log(self) -> str:
        return "".join(self._lines.copy())

    def wait_until_healthy(self, timeout: float) -> None:
        """Stops the server if that does not happen."""
        deadline = time.monotonic() + timeout
        try:
            while not (self.url and self._is_healthy()):
                if self.process.poll() is not None or time.monotonic() > deadline:
                    late = self.process.returncode is None
                    status = self.stop()
                    cause = f"within {timeout:g} s" if late else f"(exit {status})"
                    log = "" if self._echo else f". Its log:\n{self.log}"
                    raise ServerError(f"the server did not start {cause}{log}")
                time.sleep(0.05)
        except KeyboardInterrupt:
            self.stop()
            raise

    def stop(self) -> int:
        """Ends open rollouts with their output so far, and returns the exit status."""
        self.process.terminate()
        try:
            self.process.wait(_SECONDS_TO_STOP)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self._reader.join()
        return self.process.returncode

    def _is_healthy(self) -> bool:
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with suppress(OSError), without_proxy.open(f"{self.url}/health", timeout=30):
            return True
        return False

    def _read_log(self) -> None:
        assert self.process.stderr
        with self.process.stderr as stream:
            for line in stream:
                self._lines.append(line)
                if self._echo:
                    self._echo.write(line)
                if not self.url and (found := re.search(r"listening on (http://\S+:\d+)", line)):
                    self.url = found[1]


def serve(
    *args: object,
    program: str | os.PathLike[str] | None = None,
    env: Mapping[str, str] | None = None,
    echo: TextIO | None = None,
    timeout: float = 3600,
) -> Server:
    """Runs `waybill serve ARGS`, on a free port unless they name one, and waits until it is ready.

    `program` is by default the server that came with this package, or else `waybill` on the PATH.
    `env` is added to the environment, and `echo` gets a copy of the log. The server ends when this
    process does, however that happens.
    """
    program = program or default_program()
    if shutil.which(program) is None:
        raise ServerError(
            f"there is no program {os.fspath(program)!r}; put waybill on the PATH, or name it"
        )
    # The address is read from the log, so the log must have it.
    server = Server(spawn([program, "serve", "--port=0", *args, "--log-level=info"], env), echo)
    server.wait_until_healthy(timeout)
    return server


def spawn(command: Sequence[object], env: Mapping[str, str] | None) -> subprocess.Popen[str]:
    """A process for `Server`. Its sidecars use this interpreter, and so the trainer's PyTorch."""
    prctl = ctypes.CDLL(None).prctl
    started: Future[subprocess.Popen[str]] = Future()

    # Linux sends the signal when the parent *thread* ends, so this one outlasts the server.
    def run() -> None:
        try:
            process = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                env={**environment(), **(env or {})},
                encoding="utf-8",
                errors="replace",
                preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
            )
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(process)
        with suppress(ChildProcessError):
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)

    threading.Thread(target=run, daemon=True).start()
    return started.result()
