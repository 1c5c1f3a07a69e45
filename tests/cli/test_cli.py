"""The `waybill` program as a user calls it, on the embedded model."""

import json
import os
import re
import shutil
import subprocess

import pytest
from harness.locations import EMBEDDED_MODEL, program
from harness.server import serve

QUESTION = "What is 23 + 45?"


def waybill(*args, **options):
    env = {**os.environ, "HF_HUB_OFFLINE": "1"}
    return subprocess.run([program(), *args], env=env, capture_output=True, text=True, **options)


def generated(*args):
    result = waybill("generate", *args, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_with_no_arguments_it_shows_an_answer_and_its_experts(tmp_path):
    result = waybill(cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    answer = generated(QUESTION, "--temperature=0")
    assert answer["text"] == "The sum of 23 and 45 is 68."
    assert result.stdout.startswith(f"> {QUESTION}\n{answer['text']}\n")

    rows = re.findall(r'^"(.*)" +([\d ]+)$', result.stdout, re.MULTILINE)
    assert "".join(token for token, _ in rows) == answer["text"]
    routes = answer["routed_experts"][len(answer["prompt_token_ids"]) :]
    assert [list(map(int, cells.split())) for _, cells in rows] == [
        [expert for layer in row for expert in layer] for row in routes
    ]


def test_generate_agrees_with_the_server():
    sampling = {"temperature": 1.5, "top_p": 0.9, "seed": 3, "max_tokens": 20}
    answer = generated(QUESTION, *(f"--{name}={value}" for name, value in sampling.items()))
    with serve() as server:
        assert [model.id for model in server.openai.models.list()] == ["sums"]
        reply = server.post(
            "/v1/chat/completions",
            messages=[{"role": "user", "content": QUESTION}],
            logprobs=True,
            return_token_ids=True,
            **sampling,
        )
    (choice,) = reply["choices"]
    assert answer["prompt_token_ids"] == reply["prompt_token_ids"]
    assert answer["token_ids"] == choice["token_ids"]
    assert answer["text"] == choice["message"]["content"]
    assert answer["finish_reason"] == choice["finish_reason"]
    assert answer["logprobs"] == pytest.approx(
        [t["logprob"] for t in choice["logprobs"]["content"]]
    )
    assert len(answer["routed_experts"]) == reply["usage"]["total_tokens"] - 1


def test_a_raw_prompt_skips_the_template():
    text = f"<s>Be brief.\nUser: {QUESTION}\nAssistant: "
    raw = generated(EMBEDDED_MODEL, text, "--raw", "--seed=1")
    assert raw == generated(QUESTION, "--system=Be brief.", "--seed=1")


def test_a_chat_has_one_bos_though_the_tokenizer_adds_one_too(tmp_path):
    from tokenizers import Tokenizer, processors

    folder = shutil.copytree(EMBEDDED_MODEL, tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    bos = tokenizer.token_to_id("<s>")
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", bos)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    for flags in [], ["--raw"]:
        answer = generated(folder, QUESTION, "--max-tokens=1", *flags)
        assert answer["prompt_token_ids"].count(bos) == 1


def test_logs_stay_out_of_the_answer():
    result = waybill("generate", QUESTION, "--temperature=0", "--max-tokens=2", "--log-level=debug")
    assert result.stdout == "The sum\n"
    assert "--max-tokens" in result.stderr


def test_version_names_the_back_ends():
    assert re.fullmatch(r"waybill [\d.]+\ncpu: .+\ncuda: .+\n", waybill("--version").stdout)


@pytest.mark.parametrize("command", [[], ["serve"], ["generate"]])
def test_help_has_examples_and_fits_a_screen(command):
    result = waybill(*command, "--help")
    assert result.returncode == 0
    assert "Examples:\n  waybill" in result.stdout
    assert max(len(line.rstrip()) for line in result.stdout.splitlines()) <= 100


@pytest.mark.parametrize(
    ("args", "status", "named"),
    [
        (["serve", "--tp-size", "2\n"], 2, "--tp-size"),
        (["serve", "./absent"], 1, "./absent"),
        (["generate", "a", "--quantization=int3"], 1, "int3"),
        (["generate", "a", "--device=cpu", "--simd-target=MMX"], 1, "MMX"),
        (["generate", "a", "--temperature=nan"], 1, "temperature"),
        (["generate", "a", "--gpu-memory-utilization=nan"], 1, "--gpu-memory-utilization"),
        (["generate", "a" * 5000], 1, "context length"),
        (["generate", "--raw", b"\xff"], 1, "UTF-8"),
        (["generate", b"\xff"], 1, "UTF-8"),
    ],
)
def test_an_error_is_one_line(args, status, named):
    result = waybill(*args)
    assert (result.returncode, result.stdout) == (status, "")
    *logs, error = result.stderr.splitlines()
    assert error.startswith("waybill: error: ")
    assert named in error
    assert all(" warning: " in line for line in logs)  # Such as that of a GPU which is not used.
