"""The tokenizer against Hugging Face `tokenizers`, reading the same files."""

import itertools
import json
import random
import subprocess

import pytest
from harness.locations import EMBEDDED_MODEL, hub_model, program
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GLM_WORDS = QWEN_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")

SPACES = " \t\n\r\x0b\x0c\x1c\x1f\x85\xa0\u1680\u180e\u2003\u200b\u2028\u202f\u3000\ufeff"
FRAGMENTS = [
    *SPACES,
    *["  ", "   ", "\r\n", "\n\n", " the", "the", " expert", "router", "ing", "a", "aa", "ab", "_"],
    *["'s", "'S", "'LL", "'re", "'ſ", "'", "?!", "...", "\\", "$", "\0", "\x7f", "\xad", "\ufffd"],
    *["1", "12", "1234567", "٣٤", "Ⅷ", "½", "²", "专家", "混合", "、", "эксперт", "ไทย", "हिन्दी"],
    *["é", "e\u0301", "\u0301", "\u0323\u0307", "\u212b", "한", "\u1112\u1161\u11ab", "\u11a7"],
    *["😀", "👩\u200d🚀", "\U0010ffff", "▁", "▁▁", "Ġ", "<0x41>", "<", "<|", "|>", "<think"],
]
ADDED = [
    AddedToken("<s>", special=True),
    AddedToken("</s>", special=True),
    AddedToken("<think>", normalized=False),
    AddedToken("<think>>", normalized=False),
    AddedToken("<left>", lstrip=True, special=True),
    AddedToken("<right>", rstrip=True, special=True),
    AddedToken("<both>", lstrip=True, rstrip=True, normalized=True),
    AddedToken("word", single_word=True, normalized=False),
    AddedToken("cafe\u0301 au", normalized=True),
    AddedToken("<normal special>", normalized=True, special=True),
    AddedToken("é!", normalized=False),
]


def random_text(rng, fragments):
    def part():
        if rng.random() < 0.85:
            return rng.choice(fragments)
        point = rng.randrange(rng.choice([0x80, 0x800, 0xD800, 0x20000]))
        return "?" if 0xD800 <= point < 0xE000 else chr(point)

    return "".join(part() for _ in range(rng.randrange(24)))


def train(normalizer, pre_tokenizer, decoder, *, whole=(), extra=(), **options):
    """`whole` are tokens that no merge leads to; `extra` ones come first."""
    rng = random.Random(0)
    learner = Tokenizer(models.BPE())
    learner.normalizer, learner.pre_tokenizer = normalizer, pre_tokenizer
    byte_level = isinstance(decoder, decoders.ByteLevel)
    learner.train_from_iterator(
        ["".join(rng.choices(FRAGMENTS, k=12)) for _ in range(1500)],
        trainers.BpeTrainer(
            vocab_size=900,
            initial_alphabet=pre.ByteLevel.alphabet() if byte_level else [],
            show_progress=False,
        ),
    )
    learned = json.loads(learner.to_str())["model"]
    tokens = dict.fromkeys([*extra, *learned["vocab"], *whole])
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, list(map(tuple, learned["merges"])), **options))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    tokenizer.decoder = decoder
    tokenizer.add_tokens(ADDED)
    return tokenizer


def byte_level(normalizer, *splits, **options):
    steps = pre.Sequence([*splits, pre.ByteLevel(add_prefix_space=False, use_regex=False)])
    return train(normalizer, steps, decoders.ByteLevel(), **options)


def sentencepiece(normalizer, pre_tokenizer, *, strip=False, **options):
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    return train(
        normalizer,
        pre_tokenizer,
        decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * strip),
        extra=["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))],
        **{"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True, **options},
    )


def framed(tokenizer, template):
    marks = [(token, tokenizer.token_to_id(token)) for token in ("<s>", "</s>")]
    tokenizer.post_processor = processors.Sequence(
        [processors.ByteLevel(), processors.TemplateProcessing(template, special_tokens=marks)]
    )
    return tokenizer


TRAINED = {
    "qwen3": lambda: byte_level(norm.NFC(), pre.Split(Regex(QWEN_WORDS), "isolated")),
    "glm": lambda: byte_level(
        None, pre.Split(Regex(GLM_WORDS), "isolated"), ignore_merges=True, whole=["121", "ĠĠĠĠĠ"]
    ),
    "ernie": lambda: sentencepiece(norm.Sequence([norm.Replace(" ", "▁")]), None),
    "ernie-metaspace": lambda: sentencepiece(None, pre.Metaspace("▁", "never", split=False)),
    "llama2": lambda: framed(
        sentencepiece(norm.Sequence([norm.Prepend("▁"), norm.Replace(" ", "▁")]), None, strip=True),
        "<s> $A",
    ),
    "metaspace-first": lambda: sentencepiece(
        None, pre.Metaspace("▁", "first", split=False), strip=True, byte_fallback=False
    ),
    "metaspace-split": lambda: sentencepiece(
        norm.Replace(Regex(" {2,}"), " "), pre.Metaspace(), byte_fallback=False, fuse_unk=False
    ),
    "other-splits": lambda: framed(
        train(
            None,
            pre.Sequence(
                [
                    pre.Split("$", "removed"),
                    pre.Split(Regex(r"[^_]*"), "removed", invert=True),
                    pre.Digits(individual_digits=False),
                    pre.ByteLevel(add_prefix_space=True),
                ]
            ),
            decoders.ByteLevel(),
        ),
        "<s> <s> $A </s>",
    ),
}
PUBLISHED = {
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}


@pytest.fixture(scope="module", params=[*TRAINED, *PUBLISHED, "embedded"])
def folder(request, tmp_path_factory):
    if request.param == "embedded":
        return EMBEDDED_MODEL
    if request.param in PUBLISHED:
        return hub_model(PUBLISHED[request.param], weights=False)
    return saved(TRAINED[request.param](), tmp_path_factory.mktemp(request.param))


def saved(tokenizer, folder):
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def reference(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def run(folder, calls):
    command = [program("tokenizer_driver"), folder]
    return subprocess.run(command, input=json.dumps(calls), capture_output=True, encoding="utf-8")


def call(folder, calls):
    result = run(folder, calls)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def assert_same_ids(folder, texts, *, special=False):
    theirs = reference(folder).encode_batch_fast(texts, add_special_tokens=special)
    ours = call(folder, [{"encode": text, "add_special_tokens": special} for text in texts])
    wrong = [text for text, a, b in zip(texts, ours, theirs, strict=True) if a != b.ids]
    assert not wrong, f"{len(wrong)} texts differ, such as {min(wrong, key=len)[:200]!a}"


def fragments_of(folder):
    added = [token.content for token in reference(folder).get_added_tokens_decoder().values()]
    return [*FRAGMENTS, *added, "café au", "121", "     "]


@pytest.mark.parametrize("special", [False, True])
def test_random_text_gets_the_same_ids(folder, special):
    rng, fragments = random.Random(special), fragments_of(folder)
    texts = ["", *fragments, *(random_text(rng, fragments) for _ in range(1000))]
    assert_same_ids(folder, texts, special=special)


def test_added_tokens_take_the_same_neighbours(tmp_path):
    sides = ["", "a", "1", "_", "-", "\u0301", "\u200d", "½", "  ", *SPACES]
    texts = [a + token.content + b for a, token, b in itertools.product(sides, ADDED, sides)]
    texts += [a.content + gap + b.content for a in ADDED for gap in ("", "  ") for b in ADDED]
    assert_same_ids(saved(TRAINED["qwen3"](), tmp_path), texts)


@pytest.mark.parametrize("family", ["qwen3", "ernie"])
def test_long_runs_get_the_same_ids(family, tmp_path):
    runs = [unit * 200_000 for unit in "a \n1"] + [" " * 200_000 + "a", "\u0301\u0323" * 100_000]
    assert_same_ids(saved(TRAINED[family](), tmp_path), runs)


def characters():
    return [chr(point) for point in range(0x20000) if not 0xD800 <= point < 0xE000]


def test_every_character_is_normalized_alike(tmp_path):
    """Each stands between marks that it could reorder with, and in its decomposed form."""
    tokenizer = Tokenizer(
        models.BPE({c: index for index, c in enumerate(sorted(pre.ByteLevel.alphabet()))}, [])
    )
    tokenizer.normalizer, tokenizer.decoder = norm.NFC(), decoders.ByteLevel()
    tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    cases = [f"\u0345{c}\u0334{norm.NFD().normalize_str(c)}" for c in characters()]
    cases += ["\U00011935\U00011930", "\U000105d2\u0307", "가\u11a7"]  # These stay apart.
    texts = ["".join(cases[start : start + 64]) for start in range(0, len(cases), 64)]
    assert_same_ids(saved(tokenizer, tmp_path), texts)


@pytest.mark.parametrize(
    "split",
    [pre.Split(Regex(QWEN_WORDS), "isolated"), pre.Digits(individual_digits=True)],
    ids=["regex", "digits"],
)
def test_every_character_is_classed_alike(split, tmp_path):
    """With no vocabulary, each word is one unknown token, so the ids count the words."""
    tokenizer = Tokenizer(models.BPE({"<unk>": 0}, [], unk_token="<unk>", fuse_unk=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = split, decoders.Fuse()
    tokenizer.add_special_tokens(["<s>"])
    cases = [f"a{c}a!{c}!{c}{c}<s>" for c in characters()]
    texts = ["".join(cases[start : start + 16]) for start in range(0, len(cases), 16)]
    assert_same_ids(saved(tokenizer, tmp_path), texts)


@pytest.mark.parametrize("skip", [False, True])
def test_any_ids_get_the_same_text_whole_and_in_pieces(folder, skip):
    rng, tokenizer, fragments = random.Random(skip), reference(folder), fragments_of(folder)
    size = tokenizer.get_vocab_size()
    pools = [range(min(size, 300)), range(size), range(size - 12, size + 3)]
    lists = [[rng.choice(rng.choice(pools)) for _ in range(rng.randrange(12))] for _ in range(500)]
    for _ in range(500):
        ids = tokenizer.encode(random_text(rng, fragments)).ids
        lists.append([token for token in ids if rng.random() < 0.9])

    results = call(folder, [{"decode": ids, "skip_special_tokens": skip} for ids in lists])
    for ids, result in zip(lists, results, strict=True):
        expected = tokenizer.decode(ids, skip_special_tokens=skip)
        assert result["text"] == "".join(result["pieces"]) == expected, ids


def test_a_stream_holds_back_only_an_unfinished_character(tmp_path):
    tokenizer = TRAINED["qwen3"]()
    ((spelling, _),) = pre.ByteLevel(False, use_regex=False).pre_tokenize_str("a€b€")
    ids = [tokenizer.token_to_id(byte) for byte in spelling[:-1]]
    (result,) = call(saved(tokenizer, tmp_path), [{"decode": ids}])
    assert result["pieces"] == ["a", "", "", "€", "b", "", "", "\ufffd"]


def test_a_continuation_keeps_its_first_space(tmp_path):
    tokenizer = TRAINED["llama2"]()
    calls = [{"decode": tokenizer.encode("the").ids, "continues_text": on} for on in (False, True)]
    assert [r["text"] for r in call(saved(tokenizer, tmp_path), calls)] == ["the", " the"]


@pytest.mark.parametrize("eos", ["</s>", {"content": "</s>"}, "<absent>", None])
def test_eos_token_comes_from_the_config(eos, tmp_path):
    tokenizer = reference(EMBEDDED_MODEL)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": eos}))
    expected = tokenizer.token_to_id("</s>") if "</s>" in str(eos) else -1
    assert call(saved(tokenizer, tmp_path), ["eos_token"]) == [expected]


SPLIT = {"type": "Split", "pattern": {"Regex": "a"}, "behavior": "Isolated"}


@pytest.mark.parametrize(
    ("section", "value", "named"),
    [
        ("normalizer", {"type": "Lowercase"}, "Lowercase"),
        ("normalizer", {"type": "Replace"}, "malformed"),
        ("pre_tokenizer", {"type": "Sequence", "pretokenizers": [{"type": "Bert"}]}, "Bert"),
        ("pre_tokenizer", {"type": "Sequence", "pretokenizers": [SPLIT] * 1000}, "Sequence"),
        ("pre_tokenizer", {**SPLIT, "behavior": "Contiguous"}, "Contiguous"),
        ("pre_tokenizer", {**SPLIT, "pattern": {"Regex": "(a"}}, '"(a"'),
        ("model", {"type": "Unigram"}, "Unigram"),
        ("model", {"vocab": {}, "merges": [], "dropout": 0.1}, "dropout"),
        ("model", {"vocab": {"a": 2**40}, "merges": []}, str(2**40)),
        ("model", {"vocab": {"a": -1e308}, "merges": []}, "-1e+308 is not a whole number"),
        ("model", {"vocab": {"a": 1.5}, "merges": []}, "1.5 is not a whole number"),
        ("model", {"vocab": {"a": 0}, "merges": ["a a"]}, '"aa"'),
        ("model", None, "malformed"),
        ("added_tokens", [7], "malformed"),
        ("post_processor", {"type": "BertProcessing"}, "BertProcessing"),
        ("decoder", {"type": "WordPiece"}, "WordPiece"),
        ("decoder", {"type": "Strip", "content": " ", "start": 1, "stop": 0}, "Strip"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(section, value, named, tmp_path):
    file = json.loads((EMBEDDED_MODEL / "tokenizer.json").read_text())
    (tmp_path / "tokenizer.json").write_text(json.dumps({**file, section: value}))
    result = run(tmp_path, [])
    assert result.returncode == 1
    for part in ("tokenizer.json", f'"{section}"', named):
        assert part in result.stderr
