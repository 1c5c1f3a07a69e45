"""Finds the server. A wheel that holds one installs `main` as the command `waybill`."""

import os
import signal
import sys
from pathlib import Path

_BUNDLED = Path(__file__).with_name("bundle") / "bin" / "waybill"


def default_program() -> str:
    """The server that came with this package, or else the name to look for on the PATH."""
    return str(_BUNDLED) if _BUNDLED.is_file() else "waybill"


def environment() -> dict[str, str]:
    """Lends the server this interpreter for its sidecars, and the NCCL that pip has installed."""
    variables = {"WAYBILL_PYTHON": sys.executable, **os.environ}
    for entry in filter(None, sys.path):
        folder = Path(entry, "nvidia", "nccl", "lib").absolute()
        if os.path.isfile(folder / "libnccl.so.2"):
            paths = [variables.get("LD_LIBRARY_PATH", ""), str(folder)]
            return variables | {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, paths))}
    return variables


def main() -> None:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execve(_BUNDLED, ["waybill", *sys.argv[1:]], environment())
