"""`waybill trace` on stores that the server wrote. The Python package is the second reader."""

import re
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
from harness import EMBEDDED_MODEL, program, read_trace, replay_flags, serve
from waybill import find_mismatch, overlap

PROMPTS = {"a": "<s>User: What is 23 + 45?", "b": "<s>User: What is 23 + 76?"}
STORES = {
    "plain": {},
    "fused": {"use_fused_put": True, "pad_to_max_len": True, "routing_dtype": "auto"},
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("stores")
    for name, options in STORES.items():
        with serve(*replay_flags(root / name, **options)) as server:
            for key, prompt in PROMPTS.items():
                server.post("/v1/completions", prompt=prompt, max_tokens=1, user=key)
            server.post("/v1/completions", prompt=PROMPTS["a"], max_tokens=0, user="short")
    return root


def trace(root, *args):
    return subprocess.run([program(), "trace", *args], cwd=root, capture_output=True, text=True)


@pytest.mark.parametrize("store", STORES)
def test_show_lists_each_token_with_its_experts(root, store):
    shown = trace(root, "show", f"{store}/a/", "--model", EMBEDDED_MODEL).stdout
    rows = re.findall(r'^"(.*)" +([\d ]+)$', shown, re.MULTILINE)
    assert "".join(token for token, _ in rows) == PROMPTS["a"]
    expected = read_trace(root / "plain", "a").reshape(len(rows), -1).tolist()
    assert [list(map(int, cells.split())) for _, cells in rows] == expected
    assert '"id 1" ' in trace(root, "show", f"{store}/a").stdout


def test_diff_gives_each_layers_overlap_and_judges_by_the_threshold(root):
    a, b = (read_trace(root / "plain", key) for key in "ab")
    result = trace(root, "diff", "plain/a", "fused/b")
    assert result.returncode == 1
    assert re.findall(r"^ +(\d) +([\d.]+)", result.stdout, re.MULTILINE) == [
        (str(layer), f"{mean:.5f}") for layer, mean in enumerate(overlap(a, b), start=1)
    ]
    assert min(map(int, re.findall(r"row (\d+):", result.stdout))) == find_mismatch(a, b).position
    for margin, status in (-1e-6, 0), (1e-6, 1):
        threshold = f"--threshold={overlap(a, b).min() + margin}"
        assert trace(root, "diff", "plain/a", "fused/b", threshold).returncode == status
    assert trace(root, "diff", "plain/a", "plain/short").returncode == 1


def test_diff_takes_whole_stores(root, tmp_path):
    assert trace(root, "diff", "plain", "fused", "--threshold=1").returncode == 0
    shutil.rmtree(shutil.copytree(root / "fused", tmp_path / "copy") / "b")
    result = trace(root, "diff", "plain", tmp_path / "copy")
    assert result.returncode == 1
    assert "2 of 3 match" in result.stdout


def test_plot_counts_every_token_of_a_store(root, tmp_path):
    assert trace(root, "plot", "fused", "-o", tmp_path / "load.svg").returncode == 0
    ids = np.concatenate([read_trace(root / "plain", key) for key in ("a", "b", "short")])
    titles = [
        title.text for title in ElementTree.parse(tmp_path / "load.svg").iterfind(".//{*}title")
    ]
    assert titles[:24] == [
        f"layer {layer + 1}, expert {expert}: {(ids[:, layer] == expert).sum()} tokens"
        for layer in range(3)
        for expert in range(8)
    ]


@pytest.mark.parametrize(
    ("args", "named"),
    [
        ([], "show, diff or plot"),
        (["show"], "TRACE"),
        (["show", "plain"], "not a stored trace"),
        (["show", "plain/a", "--modle=x"], "--modle"),
        (["diff", "plain", "plain/a"], "two stores or two traces"),
        (["diff", "plain", "fused", "--threshold=nan"], "--threshold"),
        (["plot", "plain", "-o", "absent/load.svg"], "absent/load.svg"),
    ],
)
def test_an_error_is_not_taken_for_a_difference(root, args, named):
    result = trace(root, *args)
    assert (result.returncode, result.stdout) == (2, "")
    assert named in result.stderr


@pytest.mark.parametrize(
    ("file", "old", "new", "named"),
    [
        ("a/layer_2.pdtensor", b"RtR.", b"", "layer_2.pdtensor"),
        (".meta/a.json", b'"num_experts":8', b'"num_experts":4', "there are 4"),
        (".meta/a.json", b'"rows":', b'"rows":9', "contradicts"),
        (".meta/a.json", b'"stored_rows":', b'"stored_rows":99999999999999999', "layer_0"),
        (".meta/a.json", b'"top_k"', b'"k"', "top_k"),
        (".meta/a.json", b'version":1', b'version":"1"', "not a trace's record"),
        (".meta/a.json", b'"num_experts":8', b'"num_experts":4294967304', "not a whole number"),
        (".meta/a.json", b'"token_ids":[', b'"token_ids":[1e308,', "not a whole number"),
        (".meta/a.json", b'"id"', b'"debug_mode":true,"id"', "debug_mode"),
    ],
)
def test_damage_is_named(root, tmp_path, file, old, new, named):
    copy = shutil.copytree(root / "plain", tmp_path / "copy")
    (copy / file).write_bytes((copy / file).read_bytes().replace(old, new))
    result = trace(copy, "plot", ".")
    assert result.returncode == 2
    assert named in result.stderr
