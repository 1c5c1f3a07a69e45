"""A tokenizer.model, as ERNIE's -Paddle checkpoints have it, against SentencePiece's own module."""

import io
import json
import random
import re
import shutil
import subprocess

import pytest
from harness import EMBEDDED_MODEL, program
from text.test_tokenizer import FRAGMENTS, call, random_text, run

sentencepiece = pytest.importorskip("sentencepiece")

SIZE = 370
ADDED = {"<|IMAGE|>": SIZE, "<think>": SIZE + 1, "<|end|>": SIZE + 3}
SPECIAL = ["<s>", "</s>", "<unk>", "<mask:1>", "<|end|>"]


@pytest.fixture(scope="module", params=[False, True], ids=["ernie", "prefix_space"])
def folder(request, tmp_path_factory):
    folder, model, rng = tmp_path_factory.mktemp("spm"), io.BytesIO(), random.Random(0)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=("".join(rng.choices(FRAGMENTS[18:38], k=9)) for _ in range(300)),
        model_writer=model,
        model_type="bpe",
        vocab_size=SIZE,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=request.param,
        control_symbols=["<mask:1>", "<unnamed>"],
        minloglevel=2,
    )
    config = {
        "eos_token": "<|end|>",
        "additional_special_tokens": ["<mask:1>", "<absent>"],
        "added_tokens_decoder": {SIZE + 3: {"content": "<|end|>", "special": True}},
    }
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "added_tokens.json").write_text(json.dumps(dict(list(ADDED.items())[:2])))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def theirs(folder):
    return sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))


def texts(extra=()):
    rng = random.Random(1)
    return [random_text(rng, [*FRAGMENTS, "<unnamed>", "<absent>", *extra]) for _ in range(300)]


def test_named_tokens_are_cut_out_and_the_rest_is_sentencepieces(folder, theirs):
    named = {token: theirs.piece_to_id(token) for token in SPECIAL} | ADDED
    pattern = f"({'|'.join(map(re.escape, named))})"

    def encode(text):
        parts = re.split(pattern, text)
        return [
            i for part in parts for i in ([named[part]] if part in named else theirs.encode(part))
        ]

    samples = texts(named)
    assert call(folder, [{"encode": text} for text in samples]) == list(map(encode, samples))
    assert call(folder, ["eos_token"]) == [ADDED["<|end|>"]]


def test_decoding_is_sentencepieces(folder, theirs):
    samples = theirs.encode(texts())
    ours = call(folder, [{"decode": ids} for ids in samples])
    assert [reply["text"] for reply in ours] == [theirs.decode(ids) for ids in samples]
    ids = [1, theirs.piece_to_id("<mask:1>"), *ADDED.values(), SIZE + 2]
    skipped, kept = call(folder, [{"decode": ids}, {"decode": ids, "skip_special_tokens": False}])
    assert skipped["text"] == "<|IMAGE|><think>"
    assert kept["text"] == "<s><mask:1><|IMAGE|><think><|end|>"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("tokenizer.model", "junk"),
        ("added_tokens.json", '{"a": -1}'),
        ("added_tokens.json", '{"a": []}'),
        ("added_tokens.json", '{"a": 4294967301}'),
    ],
)
def test_a_broken_file_is_named(name, text, folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_text(text)
    result = run(tmp_path, [])
    assert result.returncode == 1
    assert name in result.stderr


def test_a_model_without_tokenizer_json_is_served_with_it(folder, theirs, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    for name in ("config.json", "model.safetensors"):
        shutil.copy(EMBEDDED_MODEL / name, tmp_path)
    command = [program(), "generate", tmp_path, "the router", "--raw", "--json", "--max-tokens=1"]
    reply = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert reply["prompt_token_ids"] == theirs.encode("the router")
