"""The examples of docs/routing-replay.md run as they are printed."""

import re

import pytest
from harness import ROOT, replay_flags, serve


def test_from_flag_to_training_step(tmp_path, monkeypatch):
    pytest.importorskip("openai")
    manual = (ROOT / "docs" / "routing-replay.md").read_text()
    examples = "".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL))
    (tmp_path / "models").symlink_to(ROOT / "models")
    monkeypatch.chdir(tmp_path)
    names = {}
    with serve(*replay_flags(tmp_path / "traces", pad_to_max_len=True), "--seed", 1) as server:
        exec(examples.replace("http://127.0.0.1:8000", server.url), names)
    assert (names["logprobs"] - names["served"]).abs().max() < 0.1
    assert names["model"].model.layers[1].mlp.gate.weight.grad.abs().sum() > 0
