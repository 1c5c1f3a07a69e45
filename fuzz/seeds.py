"""Writes a fuzz target's first inputs, from the project's own files, and the words it may need."""

import argparse
import io
import json
import re
import runpy
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
SUMS = ROOT / "models/sums"
SEPARATOR = b"\n====\n"  # As in harness.h.

Json = dict[str, Any]
Seeds = Iterator[list[Any]]  # Each is a list of parts: bytes, text, or a value to write as JSON.

CALL = {"name": "add", "arguments": {"a": 1, "b": "é\n"}}
TYPES = {"a": {"type": ["integer", "null"]}, "b": {"anyOf": [{"type": "string"}]}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"properties": TYPES}}}]
MESSAGES = [
    {"role": "user", "content": "What is 1 + 2?"},
    {"role": "assistant", "content": "", "tool_calls": [{"function": CALL | {"arguments": "{}"}}]},
    {"role": "tool", "content": "3"},
]


def sums(name: str) -> Json:
    return dict(json.loads((SUMS / f"{name}.json").read_text()))


def source_text(*patterns: str) -> str:
    paths = (path for pattern in patterns for path in sorted((ROOT / "src").glob(pattern)))
    return "".join(path.read_text() for path in paths)


def config_seeds() -> Seeds:
    base = sums("config")
    for family in re.findall(r'model_type = "(\w+)"', source_text("model/family.cc")):
        yield [base | {"model_type": family}, sums("generation_config")]
    yield [base, {}, "", "", {"layers": [[[0, 1, 2, 3], [3, 4, 5, 6, 7]]] * 3}]
    vision = {"model_type": "ernie4_5_vl_moe", "vocab_size": 103424, "vision_config": {"depth": 2}}
    yield [vision, {}, "", {"size": {"shortest_edge": 784}, "max_pixels": 78400}]
    small = {"model_type": "qwen3_moe", "head_dim": 8}
    rope = {"factor": 4, "low_freq_factor": 1, "high_freq_factor": 4, "beta_fast": 32}
    for kind in ("yarn", "llama3"):
        yield [small | {"rope_scaling": rope | {"rope_type": kind}}]
    yield [small, {}, {"quantization": {"quant_algo": "W4A8_AWQ", "exclude_modules": ["*.gate"]}}]
    weights = {"num_bits": 4, "strategy": "group", "group_size": 128}
    group = {"targets": ["re:.*proj"], "weights": weights, "input_activations": {"type": "float"}}
    mixed = {"quantization": "mix_quant", "moe_quant_type": "w4afp8", "dense_quant_type": "wint8"}
    for stored in (
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        {"quant_method": "waybill", "version": 1, "quantization": "w4afp8"},
        {
            "quant_method": "compressed-tensors",
            "config_groups": {"a": group | {"format": "pack-quantized"}},
        },
        mixed | {"is_moe_quantized": True, "is_permuted": False},
    ):
        yield [small | {"quantization_config": stored}]
    yield [mixed]
    yield ['{"quantization": ' + "[" * 60_000 + "]" * 60_000 + "}"]
    yield [{"method": "ngram", "num_speculative_tokens": 3}]
    yield [{"use_cudagraph": False}]
    redis = {"routing_store_type": "redis", "redis_url": "redis://a:b%40@[::1]:1/2"}
    yield [{"enable_routing_replay": True, "ttl_seconds": 1} | redis]


def image_seeds() -> Seeds:
    def saved(mode: str, size: tuple[int, int], kind: str, **options: Any) -> bytes:
        file = io.BytesIO()
        Image.linear_gradient("L").resize(size).convert(mode).save(file, kind, **options)
        return file.getvalue()

    for size in ((1, 200), (30, 17), (130, 120)):
        for mode in ("1", "P", "LA", "RGB"):
            yield [saved(mode, size, "PNG")]
        for mode in ("L", "RGB", "CMYK"):
            yield [saved(mode, size, "JPEG", progressive=mode == "RGB")]
    yield ["data:image/png;base64,iVBO\r\nRw=="]


def jinja_seeds() -> Seeds:
    snippets = runpy.run_path(str(ROOT / "tests/text/jinja_snippets.py"))
    request = {"messages": MESSAGES[:1], "variables": snippets["VARIABLES"]}
    for line in snippets["EXPRESSIONS"]:
        yield ["{{ " + line + " }}", request]
    for template in snippets["TEMPLATES"] + snippets["FAULTS"]:
        yield [template, request]
    template, chat = (
        (SUMS / "chat_template.jinja").read_text(),
        {"messages": MESSAGES, "tools": TOOLS},
    )
    yield [template, chat, sums("tokenizer_config")]
    yield ["", chat, {"chat_template": [{"name": "default", "template": "{{ messages|tojson }}"}]}]


def message_seeds() -> Seeds:
    for kind in range(6):
        for first in range(15):
            yield [bytes([kind, first]) + bytes(300)]
    yield [b"\2\3\2"]  # A Flush whose flag is 2.
    update = struct.pack("<BI56xBB", 1, 1, 0, 1)  # A Report's first, up to its trace.
    for layers, top_k, ids in ((1, 0, 0), (2**31, 2**31, 1), (1, 2, 1), (1, 1, 1)):
        yield [update + struct.pack("<3I", layers, top_k, ids) + bytes(300)]


def reply_seeds() -> Seeds:
    pairs = (
        "<arg_key>a</arg_key><arg_value>1</arg_value><arg_key>b</arg_key><arg_value>2</arg_value>"
    )
    for text in (
        f"<think>\nSo.\n</think>\n<tool_call>\n{json.dumps(CALL)}\n</tool_call>",
        f"So.</think><response>3</response><tool_call>add\n{pairs}</tool_call>",
        f"<|tool_call|>{json.dumps([CALL, CALL])}",
    ):
        yield [text, TOOLS, "<think>"]


def request_seeds() -> Seeds:
    sampling = {"n": 2, "temperature": 0.5, "top_p": 0.9, "stop": ["3"], "logit_bias": {"5": 1}}
    scores = {"logprobs": 2, "prompt_logprobs": 1, "max_tokens": 8}
    for stream in (False, True):
        common = {"stream": stream, "return_routed_experts": True, "return_token_ids": True}
        openai = common | sampling | scores | {"stream_options": {"include_usage": True}}
        yield ["/v1/chat/completions", openai | {"messages": MESSAGES, "tools": TOOLS}]
        parts = [{"role": "user", "content": [{"type": "text", "text": "1"}]}]
        yield ["/v1/chat/completions", common | {"messages": parts, "return_meta_info": True}]
        yield ["/v1/completions", openai | {"prompt": ["1 + é", "2"], "echo": True}]
        yield ["/v1/completions", common | {"prompt": [5, 6], "completion_token_ids": [7]}]
        sglang = {"return_logprob": True, "logprob_start_len": 0, "token_ids_logprob": [5]}
        yield ["/generate", common | sglang | {"text": ["1", "2"], "sampling_params": sampling}]
        yield ["/generate", common | {"input_ids": [5, 6], "rid": "a", "image_data": None}]
        vllm = {"token_ids": [5, 6], "sampling_params": sampling | scores}
        yield ["/inference/v1/generate", common | vllm]
    tensors = [{"name": "a", "dtype": "float32", "shape": [2], "offset": 0}]
    yield ["/weights/put", {"buffers": [{"cuda_ipc": "AAAA"}], "tensors": tensors}]
    command = {"weight_version": 1, "model_path": ".", "rid": "a", "req_ids": ["a"]}
    for path in re.findall(r'Route\{"\w+", "(.+?)"', source_text("server/control/*.cc")):
        yield [f"{path}?mode=wait&tags=weights%2Ckv_cache", command]


def safetensors_seeds() -> Seeds:
    header = {
        "__metadata__": {"format": "pt"},
        "a": {"dtype": "BF16", "shape": [2, 2], "data_offsets": [0, 8]},
        "b": {"dtype": "I64", "shape": [1, 1], "data_offsets": [8, 16]},
        "c": {"dtype": "F32", "shape": [0], "data_offsets": [16, 16]},
    }
    yield [header, bytes(16)]
    yield [header, bytes(16), {"weight_map": {"a": "shard", "b": "./shard"}}]
    yield [(SUMS / "model.safetensors").read_bytes()[:1024]]


def tokenizer_seeds() -> Seeds:
    text = "<s>It's  12 + 345, e\u0301 世界😀\n\tab</s>"
    yield [text]
    # A small vocabulary, so that changes fall on the other sections too.
    spellings = ["<unk>", "<s>", "</s>", "a", "b", "ab", "▁", "Ġ", "1", "<0x0A>", "<0xC3>"]
    vocabulary = {spelling: number for number, spelling in enumerate(spellings)}
    base = sums("tokenizer")
    base["model"] |= {"vocab": vocabulary, "merges": [["a", "b"]]}
    yield [text, base, sums("tokenizer_config")]
    split = {"type": "Split", "pattern": {"Regex": r"\p{L}+|\s+(?!\S)"}, "behavior": "Isolated"}
    steps = [split, {"type": "Digits"}, {"type": "ByteLevel"}]
    template = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
        "special_tokens": {"<s>": {"ids": [1]}},
    }
    byte_level = {
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "post_processor": template,
        "decoder": {"type": "ByteLevel"},
    }
    yield [text, base | byte_level]
    base["decoder"]["decoders"].append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"}
    prepend = {"type": "Prepend", "prepend": "▁"}
    yield [text, base | {"pre_tokenizer": metaspace, "normalizer": prepend}]


def trace_seeds() -> Seeds:
    store = ROOT / "tests/python/sums_baseline"
    for record in sorted((store / ".meta").iterdir()):
        layers = sorted((store / record.stem).iterdir())
        yield [record.read_bytes(), *(layer.read_bytes() for layer in layers)]


# Each target's seeds, and the sources whose short strings are its words.
TARGETS: dict[str, tuple[Callable[[], Seeds], list[str]]] = {
    "config": (
        config_seeds,
        [
            "model/*config.cc",
            "model/family.cc",
            "model/formats/*.cc",
            "quant/scheme.cc",
            "replay/config.cc",
            "cli/speculation_flags.cc",
        ],
    ),
    "image": (image_seeds, ["image/decode.cc"]),
    "jinja": (jinja_seeds, ["text/jinja/*.cc", "text/chat_template*.cc"]),
    "message": (message_seeds, []),
    "reply": (reply_seeds, ["text/reply/*"]),
    "request": (request_seeds, ["server/**/*.cc", "engine/batch_json.cc"]),
    "safetensors": (safetensors_seeds, ["checkpoint/safetensors.cc"]),
    "tokenizer": (tokenizer_seeds, ["text/bpe/*.cc"]),
    "trace": (trace_seeds, ["cli/trace/stored_trace.cc"]),
}


def joined(parts: Iterable[Any]) -> bytes:
    texts = (part if isinstance(part, str | bytes) else json.dumps(part) for part in parts)
    return SEPARATOR.join(text.encode() if isinstance(text, str) else text for text in texts)


def write(target: str, folder: Path) -> None:
    """Makes the folder `seeds` and the file `words`, which is a libFuzzer dictionary."""
    make_seeds, sources = TARGETS[target]
    (folder / "seeds").mkdir(parents=True, exist_ok=True)
    for number, parts in enumerate(make_seeds()):
        (folder / "seeds" / str(number)).write_bytes(joined(parts))
    words = {'"a"', *re.findall(r'"[\w<>|/-]{1,40}"', source_text(*sources), re.ASCII)}
    (folder / "words").write_text("".join(f"{word}\n" for word in sorted(words)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    write(arguments.target, arguments.folder)
