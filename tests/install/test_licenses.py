"""scripts/licenses.sh, on made-up environments and toolkits."""

import json
import os
import shutil
import subprocess

import pytest
from harness import ROOT


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture
def host(tmp_path):
    """Has a conda environment, its installer's cache, and a bundle with one of its libraries."""
    folder = tmp_path / "a host"
    for package, text, files in [
        ("libstdcxx", "EXCEPTION", ["lib/libstdc++.so.6"]),
        ("ld_impl_linux-64", "COPYING3", []),
        ("cuda-cudart-static_linux-64", "LICENSE", []),
    ]:
        cache = folder / "cache" / package
        write(cache / "info" / "licenses" / text, f"of {package}")
        record = {"extracted_package_dir": str(cache), "files": files, "license": "Some"}
        write(folder / "env" / "conda-meta" / f"{package}-1.0-0.json", json.dumps(record, indent=2))
    write(folder / "bundle" / "lib" / "libstdc++.so.6")
    return folder


def add_licenses(host, nvcc):
    """The texts by their folders, the index, and the warnings."""
    if nvcc:
        write(host / nvcc)
    script = 'set -euo pipefail; source scripts/licenses.sh; add_licenses "$@"'
    command = ["bash", "-c", script, "bash", host / "bundle", host / nvcc if nvcc else ""]
    env = os.environ | {"WAYBILL_PREFIX": str(host / "env")}
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    folder = host / "bundle" / "share" / "licenses"
    texts = {path.parent.name: path.read_text() for path in folder.glob("*/*")}
    return texts, (folder / "index.txt").read_text(), result.stderr


GCC = {"libstdcxx-1.0-0": "of libstdcxx", "gpl-3.0": "of ld_impl_linux-64"}


def test_a_build_without_cuda_has_the_gpl_and_nothing_of_nvidia(host):
    texts, index, warnings = add_licenses(host, None)
    assert (texts, "cuda" in index, warnings) == (GCC, False, "")


@pytest.mark.parametrize(
    ("nvcc", "text"),
    [
        ("opt/cuda/bin/nvcc", "opt/cuda/EULA.txt"),
        ("usr/local/cuda-13.0/bin/nvcc", "usr/share/doc/cuda-cudart-13-0/copyright"),
        ("nvidia/cu13/bin/nvcc", "nvidia_cuda_runtime-13.0.96.dist-info/licenses/License.txt"),
    ],
)
def test_an_installed_toolkit_gives_its_licence(host, nvcc, text):
    write(host / text, "of the toolkit")
    texts, _, warnings = add_licenses(host, nvcc)
    assert (texts, warnings) == (GCC | {"cuda-toolkit": "of the toolkit"}, "")


def test_condas_toolkit_gives_its_licence(host):
    runtime = "cuda-cudart-static_linux-64"
    assert add_licenses(host, "env/bin/nvcc")[0] == GCC | {f"{runtime}-1.0-0": f"of {runtime}"}


def test_the_index_says_where_each_absent_text_is(host):
    shutil.rmtree(host / "cache")
    texts, index, warnings = add_licenses(host, "opt/cuda/bin/nvcc")
    assert not texts
    for address in "gnu.org/licenses/gpl-3.0", "nvidia.com/cuda/eula", "conda-forge/libstdcxx\n":
        assert address in index and address in warnings
