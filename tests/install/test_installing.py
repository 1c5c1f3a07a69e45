"""Each way to install waybill serves a rollout with its trace, away from the clone."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import venv
from pathlib import Path
from zipfile import ZipFile

import pytest
import waybill
from harness import EMBEDDED_MODEL, ROOT, program
from safetensors.torch import load_file, save_file

QUESTION = "What is 23 + 45?"
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")
MAKE_WHEEL = (*PIP, "wheel", ROOT, "--no-deps", "--no-build-isolation", "--no-index", "--wheel-dir")

# Prints the trace of a greedy rollout. The arguments are the prompt and, perhaps, the program.
ROLL_OUT = """
import httpx, json, sys, waybill
config = '{"enable_routing_replay": true, "local_store_dir": "traces"}'
flags = ["--device=cpu", "--routing-replay-config", config]
with waybill.serve(*flags, **dict(zip(["program"], sys.argv[2:]))) as server:
    body = {"messages": [{"role": "user", "content": sys.argv[1]}], "temperature": 0, "user": "a"}
    httpx.post(server.url + "/v1/chat/completions", json=body, trust_env=False).raise_for_status()
    maps = open(f"/proc/{server.process.pid}/maps").read().splitlines()
files = sorted({line.split(maxsplit=5)[-1] for line in maps if ".so" in line})
print(json.dumps([waybill.LocalStore("traces").read("a").tolist(), files]))
"""


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def generated(model, *flags):
    return json.loads(run(program(), "generate", model, QUESTION, "--json", *flags))


@pytest.fixture(scope="module")
def build():
    """The build folder's CMake cache."""
    cache = program().parents[1] / "CMakeCache.txt"
    if cache != (ROOT / "build" / "release").resolve() / cache.name or not cache.is_file():
        pytest.skip("the programs are not this clone's release build")
    return dict(re.findall(r"^(\w+):[A-Z]+=(.*)$", cache.read_text(), re.MULTILINE))


@pytest.fixture
def away(tmp_path):
    folder = tmp_path / "a user's földer"
    folder.mkdir()
    return folder


def assert_serves(python, bundle, build, away, *program_name, path=""):
    env = {"PATH": "/usr/bin:/bin", "PYTHONPATH": str(path)}
    printed = run(python, "-c", ROLL_OUT, QUESTION, *program_name, cwd=away, env=env)
    trace, libraries = json.loads(printed)
    assert trace == generated(EMBEDDED_MODEL, "--temperature=0", "--device=cpu")["routed_experts"]
    foreign = [Path(name).name for name in libraries if not Path(name).is_relative_to(bundle)]
    assert all(re.match(r"ld-|lib(c|dl|m|nss_\w+|pthread|resolv|rt|util)[.-]", n) for n in foreign)
    assert search_path(bundle / "bin" / "waybill", build) == ["$ORIGIN/../lib"]
    # Of a library, of headers alone, and of a package that installs its own text.
    for package in ("libcurl", "nlohmann_json", "libstdcxx"):
        assert any(bundle.glob(f"share/licenses/{package}-*/*")), package
    licenses = bundle / "share" / "licenses"
    assert "GNU GENERAL PUBLIC LICENSE" in (licenses / "gpl-3.0" / "COPYING3").read_text()
    has_cuda = bool(build.get("CMAKE_CUDA_COMPILER"))
    assert ("cuda-" in (licenses / "index.txt").read_text()) == has_cuda


def search_path(executable, build):
    (found,) = re.findall(r"\(RU?N?PATH\).*\[(.*)\]", run(build["CMAKE_READELF"], "-d", executable))
    return found.split(":")


def test_the_built_program_loads_nothing_from_the_working_folder(build):
    assert all(entry.startswith(("/", "$ORIGIN")) for entry in search_path(program(), build))


def test_the_tarball(build, away):
    made = subprocess.run(ROOT / "scripts" / "bundle", capture_output=True, text=True)
    assert made.returncode == 0 and "CMake Warning" not in made.stderr, made.stderr
    run("tar", "-xf", made.stdout.strip(), "-C", away)
    bundle = away / "waybill"
    package = bundle / "share" / "waybill" / "python"
    assert_serves(sys.executable, bundle, build, away, bundle / "bin" / "waybill", path=package)


def test_the_wheel_within_the_projects_environment(build, away):
    run(*MAKE_WHEEL, away, env=os.environ | {"CONDA_PREFIX": build["CMAKE_PREFIX_PATH"]})
    (wheel,) = away.glob("waybill-*-py3-none-manylinux_*.whl")
    venv.create(away / "env", system_site_packages=True, symlinks=True)
    python = away / "env" / "bin" / "python"
    run(
        python,
        *PIP[1:],
        "install",
        "--no-index",
        "--no-compile",
        "--ignore-installed",
        "--no-deps",
        wheel,
    )
    (bundle,) = away.glob("env/lib/python*/site-packages/waybill/bundle")
    assert_serves(python, bundle, build, away)
    assert (bundle / "lib" / "libucp.so.0").is_file()  # Only CPU ranks load it.
    version = run(python.with_name("waybill"), "--version").split()[1]
    assert version == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


def test_a_trainers_wheel_needs_no_tools_and_hides_no_server(away):
    run(*MAKE_WHEEL, away, env={"PATH": "", "CONDA_PREFIX": sys.prefix})
    (wheel,) = away.glob("waybill-*-py3-none-any.whl")
    names = ZipFile(wheel).namelist()
    assert "waybill/client.py" in names
    assert not [name for name in names if "bundle" in name or "entry_points" in name]


def test_the_server_finds_the_nccl_of_pip_after_the_users_own(away, monkeypatch):
    folder = away / "nvidia" / "nccl" / "lib"
    folder.mkdir(parents=True)
    (folder / "libnccl.so.2").touch()
    monkeypatch.syspath_prepend(away)
    monkeypatch.setenv("LD_LIBRARY_PATH", "/own")
    assert waybill.program.environment()["LD_LIBRARY_PATH"] == f"/own:{folder}"


def test_the_cmake_package(build, tmp_path):
    cmake, toolchain = build["CMAKE_COMMAND"], build["CMAKE_PREFIX_PATH"]
    env = os.environ | {"PATH": f"{toolchain}/bin:{os.environ['PATH']}"}
    prefix, example = tmp_path / "prefix", tmp_path / "example"
    run(cmake, "--install", program().parents[1], "--component", "api", "--prefix", prefix)
    assert [path.name for path in prefix.glob("include/**/*.h")] == ["waybill.h"]
    settings = (
        "-G",
        "Ninja",
        f"-DCMAKE_PREFIX_PATH={prefix};{toolchain}",
        "-DCMAKE_CXX_COMPILER=g++",
    )
    run(cmake, "-S", ROOT / "examples" / "cpp", "-B", example, *settings, env=env)
    run(cmake, "--build", example, env=env)

    trained = shutil.copytree(EMBEDDED_MODEL, tmp_path / "trained")
    tensors = load_file(trained / "model.safetensors")
    save_file({name: tensor * 1.1 for name, tensor in tensors.items()}, trained / "new")
    (trained / "new").rename(trained / "model.safetensors")
    printed = run(example / "rollout", EMBEDDED_MODEL, QUESTION, trained)
    rollouts = re.findall(r"answer: (.*)\nlog-probability: (.*)\nexperts.*: (.*)", printed)
    assert len(rollouts) == 4
    for model, (text, logprob, experts) in zip(
        (EMBEDDED_MODEL, trained), rollouts[::2], strict=True
    ):
        expected = generated(model, "--seed=1", "--temperature=1", "--max-tokens=32")
        assert text == expected["text"]
        assert float(logprob) == pytest.approx(sum(expected["logprobs"]), rel=1e-5)
        assert experts.split() == [
            str(e) for layer in expected["routed_experts"][-1] for e in layer
        ]

    command = [example / "rollout", EMBEDDED_MODEL, QUESTION, tmp_path / "absent"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "absent" in result.stderr) == (1, True)
