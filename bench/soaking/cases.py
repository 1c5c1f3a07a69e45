"""The requests of a soak, for the embedded model."""

import json
import random
from dataclasses import dataclass
from typing import Any

from dialects import ROUTES, VLLM, Json, request_body

VOCABULARY = 384
CONTEXT = 2048

_THEMES = 12  # Prompts of one theme begin alike, and so share pages.
_SETTINGS: list[Json] = [
    {"temperature": 0},
    {"temperature": 1.7},
    {"temperature": 0.6, "top_p": 0.9},
    {"top_k": 12},
    {"min_p": 0.05},
    {"repetition_penalty": 1.3},
    {"presence_penalty": 0.5, "frequency_penalty": 0.3},
    {"logit_bias": {"7": 3, "2": -2}},
    {"stop": [" is", "="]},
    {"min_tokens": 1, "stop_token_ids": [300]},
]
_BAD_SETTINGS: list[Json] = [
    {"temperature": float("nan")},
    {"top_k": 0.5},
    {"seed": 2**64},
    {"n": 1025},
    {"max_tokens": -1},
    {"stop": ["x"] * 257},
    {"stop_token_ids": [VOCABULARY]},
    {"logit_bias": {"-1": 1}},
]


@dataclass(frozen=True)
class Case:
    route: str
    prompt: list[int] | str
    settings: Json

    def body(self, name: str | None = None, stream: bool = False) -> Json:
        fields: Json = {"name": name, "stream": stream, "trace": True}
        return request_body(self.route, self.prompt, **fields | self.settings)


def make_case(number: int) -> Case:
    rng = random.Random(number)
    route = rng.choice(ROUTES)
    settings: Json = {
        "seed": number,
        "n": rng.choice([1, 1, 1, 2, 5]),
        "top": rng.choice([0, 0, 3]),
    }
    settings |= {"max_tokens": rng.choice([1, 8, 24, 70, 200]), "ignore_eos": rng.random() < 0.6}
    for some in rng.sample(_SETTINGS, rng.randrange(3)):
        settings |= some
    if route != VLLM and rng.random() < 0.3:
        return Case(route, f"What is {rng.randrange(100)} + {rng.randrange(100)}?", settings)
    theme = random.Random(-1 - rng.randrange(_THEMES))
    start = theme.choices(range(VOCABULARY), k=rng.choice([0, 60, 64, 128, 200, 200, 640]))
    return Case(route, start + rng.choices(range(VOCABULARY), k=rng.randint(1, 70)), settings)


def make_bad_body(case: Case, rng: random.Random) -> Any:
    """One that must get a 400."""
    prompt = rng.choice([[], [-1], [VOCABULARY], [5] * CONTEXT])
    text = json.dumps(case.body()).encode()
    return rng.choice(
        [
            Case(case.route, case.prompt, case.settings | rng.choice(_BAD_SETTINGS)).body(),
            Case(case.route, prompt, case.settings).body(),
            text[: rng.randrange(len(text))],
            b"[" * 1000,
            b"\xff" + rng.randbytes(100),
        ]
    )
