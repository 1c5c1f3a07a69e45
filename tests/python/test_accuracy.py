"""The accuracy suite, on the embedded ERNIE model and a tiny random GLM.

The baseline holds this server's own earlier answers, so it only shows drift. After a deliberate
change to the CPU's arithmetic, delete it and run
    scripts/accuracy models/sums --prompts tests/python/sums_prompts.txt \
        --save-baseline tests/python/sums_baseline -- --device cpu
"""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from e2e.random_models import TINY, make_model
from harness import EMBEDDED_MODEL, program
from safetensors.torch import load_file, save_file
from waybill import LocalStore
from waybill.accuracy.__main__ import check_baseline, check_batching, main
from waybill.accuracy.rollouts import CHATS, Rollout, Rollouts

BASELINE = Path(__file__).with_name("sums_baseline")
SUMS = EMBEDDED_MODEL, "--prompts", Path(__file__).with_name("sums_prompts.txt")


@pytest.fixture
def suite(capsys):
    def run(*arguments):
        status = main(["--program", str(program()), *map(str, arguments)])
        return status, "".join(capsys.readouterr())

    return run


def save_glm(folder, experts):
    moe = {"n_routed_experts": experts, "num_experts_per_tok": 4, "moe_intermediate_size": 40}
    make_model("glm4_moe", TINY | moe | {"vocab_size": 384}).save_pretrained(folder)
    for name in "tokenizer.json", "tokenizer_config.json", "chat_template.jinja":
        shutil.copy(EMBEDDED_MODEL / name, folder)
    return folder


def save_glm_draft(folder, model):
    """A draft layer that is a copy of the model's last, with experts of its own."""
    config = json.loads((model / "config.json").read_text())
    layers, hidden = config["num_hidden_layers"], config["hidden_size"]
    last = f"model.layers.{layers - 1}."
    tensors = load_file(model / "model.safetensors")
    draft = {name.removeprefix(last): t for name, t in tensors.items() if name.startswith(last)}
    draft |= {f"{n}.weight": torch.ones(hidden) for n in ["enorm", "hnorm", "shared_head.norm"]}
    draft["eh_proj.weight"] = torch.eye(hidden).repeat(1, 2)
    folder.mkdir()
    named = {f"model.layers.{layers}.{name}": tensor for name, tensor in draft.items()}
    save_file(named, folder / "model.safetensors")
    return folder


def mtp_flag(**keys):
    config = {"method": "mtp", "num_speculative_tokens": 2, "adaptive": False} | keys
    return f"--speculative-config={json.dumps(config)}"


@pytest.mark.parametrize("flags", [[], [mtp_flag()]], ids=["plain", "mtp"])
def test_ernie_matches_the_saved_baseline(suite, flags):
    status, report = suite(*SUMS, "--baseline", BASELINE, "--", "--device=cpu", *flags)
    assert status == 0, report
    assert report.count("ok    baseline") == 2


def test_quantized_ernie_passes(suite, device):
    status, report = suite(*SUMS, "--samples=4", "--", "--device", device, "-q", "w4afp8")
    assert status == 0, report


def test_glm_with_mtp_matches_its_baseline_and_replay_lowers_its_kl(suite, device, tmp_path):
    model = save_glm(tmp_path / "glm", experts=12), "--max-tokens=40", "--samples=4"
    flags = "--", "--device", device, "--quantization=wfp8afp8"
    saving = "--save-baseline", tmp_path / "baseline", "--no-reference"
    assert suite(*model, *saving, *flags, "--max-num-seqs=1")[0] == 0
    schedule = "--max-num-seqs=8", "--max-num-batched-tokens=16"
    mtp = mtp_flag(model=str(save_glm_draft(tmp_path / "draft", tmp_path / "glm")))
    status, report = suite(*model, "--baseline", tmp_path / "baseline", *flags, *schedule, mtp)
    assert status == 0, report
    without, with_trace = re.search(r"KL is (\S+) without the trace, and (\S+)", report).groups()
    assert float(with_trace) < float(without)


def test_other_weights_in_the_reference_fail(suite, tmp_path):
    served = save_glm(tmp_path / "served", experts=12)
    other = save_glm(tmp_path / "other", experts=16)
    status, report = suite(served, "--reference", other, "--max-tokens=8", "--samples=1")
    assert status == 1
    assert re.findall(r"FAIL +(\w+)", report) == ["transformers", "replay"]
    assert "not routing" in report and "--max-kl" in report


def test_one_changed_id_or_a_missing_row_fails():
    store = LocalStore(BASELINE)
    good = {name: Rollout([1], np.zeros(1), np.zeros(1), store.read(name)) for name in CHATS}
    first, second = CHATS
    changed = good[first].trace.copy()
    changed[3, 1, 0] = min(set(range(8)) - set(changed[3, 1]))
    bad = {
        first: replace(good[first], trace=changed),
        second: replace(good[second], trace=good[second].trace[:-1]),
    }
    assert [passed for passed, _ in check_baseline(Rollouts(bad, {}, []), store)] == [False] * 2
    assert not check_batching(Rollouts(good, {first: [good[first], bad[first]]}, []))[0]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--", "--quantization=int3"], "int3"),
        (["--", "--no-such-flag"], "--no-such-flag"),
        (["--baseline", "absent"], "no trace"),
        (["--save-baseline", BASELINE], "exists"),
        (["--program", "./absent"], "--program"),
    ],
)
def test_what_keeps_it_from_running_is_named(suite, arguments, named):
    status, report = suite(EMBEDDED_MODEL, *arguments)
    assert status == 2
    assert named in report
