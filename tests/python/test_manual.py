"""The manual's examples run as they are printed, and its links hold."""

import re
import subprocess
import sys

import pytest
from harness import ROOT, replay_flags, serve

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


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


def test_the_modelled_table_is_what_its_program_prints():
    table = subprocess.check_output([sys.executable, ROOT / "bench" / "expert_parallel_model.py"])
    assert f"\n\n{table.decode()}\n" in (ROOT / "docs" / "expert-parallel.md").read_text()


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
