"""A tokenizer built like ERNIE 4.5's: BPE over characters, with bytes for all other text."""

import json
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from embedded_model.task import WORDINGS

UNKNOWN, BOS, EOS = SPECIAL_TOKENS = ("<unk>", "<s>", "</s>")

CHAT_TEMPLATE = r"""{{- bos_token -}}
{%- for message in messages -%}
    {%- if message["role"] == "user" -%}
        {{- "User: " + message["content"] + "\n" -}}
    {%- elif message["role"] == "assistant" -%}
        {{- "Assistant: " + message["content"] + eos_token -}}
    {%- else -%}
        {{- message["content"] + "\n" -}}
    {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- "Assistant: " -}}
{%- endif -%}
"""


def save_tokenizer(folder: Path, context: int) -> None:
    _build().save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "unk_token": UNKNOWN,
        "bos_token": BOS,
        "eos_token": EOS,
        "pad_token": UNKNOWN,
        "model_max_length": context,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")


def _build() -> Tokenizer:
    pieces, merges = _learn_words()
    tokens = [*SPECIAL_TOKENS, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(
        models.BPE(vocabulary, merges, unk_token=UNKNOWN, fuse_unk=True, byte_fallback=True)
    )
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    return tokenizer


def _learn_words() -> tuple[list[str], list[tuple[str, str]]]:
    """The pieces and merges that make each word of the task one token, and leave digits single."""
    texts = [f"User: {question}\nAssistant: " for question in WORDINGS] + list(WORDINGS.values())
    learner = Tokenizer(models.BPE())
    learner.normalizer = normalizers.Replace(" ", "▁")
    learner.pre_tokenizer = pre_tokenizers.Split(Regex(r"▁?([A-Za-z]+:?|[+=])|."), "isolated")
    learner.train_from_iterator(
        [text.format(a=0, b=0, total=0) for text in texts],
        trainers.BpeTrainer(initial_alphabet=list("0123456789"), show_progress=False),
    )
    learned = json.loads(learner.to_str())["model"]
    return list(learned["vocab"]), [(left, right) for left, right in learned["merges"]]
