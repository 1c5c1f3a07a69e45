"""Builds the Python package with setuptools, and adds the server to its wheel.

`pip wheel . -C server=yes` or `no` says whether to. By default the server is built only within a
conda environment made from environment.yml, so that a trainer needs no compiler.
"""

import base64
import hashlib
import os
import platform
import re
import stat
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403 (the other hooks)

ROOT = Path(__file__).resolve().parents[1]
PURE_TAG = "py3-none-any"
TAG = f"py3-none-manylinux_2_28_{platform.machine()}"  # environment.yml's sysroot sets the glibc.
COMMAND = "[console_scripts]\nwaybill = waybill.program:main\n"


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    choice = (config_settings or {}).get("server", "auto")
    if choice not in ("auto", "yes", "no"):
        raise SystemExit(f"waybill: the setting server is {choice!r}; use auto, yes or no")
    name: str = build_meta.build_wheel(wheel_directory, config_settings, metadata_directory)
    toolchain = active_toolchain()
    if choice == "no" or (choice == "auto" and not toolchain):
        return name
    return add_server(Path(wheel_directory, name), build_bundle(toolchain)).name


def active_toolchain() -> str | None:
    """The active conda environment, if it has every package of environment.yml."""
    prefix, listing = os.environ.get("CONDA_PREFIX"), ROOT / "environment.yml"
    if not prefix or not listing.is_file():
        return None
    wanted = set(re.findall(r"^  - ([\w.-]+)", listing.read_text("utf-8"), re.MULTILINE))
    installed = {file.name.rsplit("-", 2)[0] for file in Path(prefix).glob("conda-meta/*.json")}
    return prefix if wanted <= installed else None


def build_bundle(toolchain: str | None) -> Path:
    script = ROOT / "scripts" / "bundle"
    if not script.is_file():
        raise SystemExit("waybill: the server's sources are not here; build from a clone")
    env = os.environ | ({"WAYBILL_TOOLCHAIN": toolchain} if toolchain else {})
    result = subprocess.run([script, "--unpacked"], env=env, stdout=subprocess.PIPE)
    if result.returncode != 0:
        raise SystemExit("waybill: the server did not build; `-C server=no` leaves it out")
    return Path(os.fsdecode(result.stdout).removesuffix("\n"))


def files_of(bundle: Path) -> Iterator[Path]:
    """A wheel holds no links, so a library goes under the name by which it is loaded: the first
    of its chain of links."""
    files = sorted(path for path in bundle.rglob("*") if path.is_file())
    targets = {path.parent / path.readlink() for path in files if path.is_symlink()}
    return (path for path in files if path not in targets)


def add_server(pure: Path, bundle: Path) -> Path:
    """Writes the wheel again with the bundle, under the platform's tag."""
    with ZipFile(pure) as source:
        package = {name: source.read(name) for name in source.namelist()}
    info = "-".join(pure.name.split("-")[:2]) + ".dist-info"
    del package[f"{info}/RECORD"]
    package[f"{info}/entry_points.txt"] = COMMAND.encode()
    package[f"{info}/WHEEL"] = (
        package[f"{info}/WHEEL"]
        .replace(PURE_TAG.encode(), TAG.encode())
        .replace(b"Root-Is-Purelib: true", b"Root-Is-Purelib: false")
    )
    server = {f"waybill/bundle/{p.relative_to(bundle)}": p.read_bytes() for p in files_of(bundle)}
    files = server | package
    record = "".join(f"{name},sha256={digest(data)},{len(data)}\n" for name, data in files.items())
    files[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()

    path = pure.with_name(pure.name.replace(PURE_TAG, TAG))
    with ZipFile(path, "w") as wheel:
        for name, data in files.items():
            entry = ZipInfo(name)
            mode = 0o755 if name.startswith("waybill/bundle/bin/") else 0o644
            entry.external_attr = (stat.S_IFREG | mode) << 16
            wheel.writestr(entry, data, ZIP_DEFLATED)
    pure.unlink()
    return path


def digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
