"""One request in the words of each route for rollouts, and one form for all their replies."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
SGLANG = "/generate"
VLLM = "/inference/v1/generate"
ROUTES = (CHAT, COMPLETIONS, SGLANG, VLLM)

Json = dict[str, Any]

_SGLANG_NAMES = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "seed": "sampling_seed",
}


@dataclass
class Choice:
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    tops: list[dict[int, float]] = field(default_factory=list)  # Empty unless they were asked for.
    text: str = ""  # vLLM's route has none.
    finish: str | None = None
    versions: list[str] = field(default_factory=list)  # Of the weights that drew its tokens.
    trace: str | None = None  # In base64.


class StreamError(Exception):
    """A stream that ended with an error, or did not end."""


def name_on(route: str, setting: str) -> str:
    """The route's word for one of OpenAI's settings."""
    return _SGLANG_NAMES.get(setting, setting) if route == SGLANG else setting


def request_body(
    route: str,
    prompt: list[int] | str,
    *,
    name: str | None = None,
    top: int = 0,
    stream: bool = False,
    trace: bool = False,
    **settings: Any,
) -> Json:
    """Asks for ids and log-probabilities. Text is a user's message in a chat, and not for vLLM."""
    body: Json = {"stream": stream, "return_routed_experts": trace}
    is_text = isinstance(prompt, str)
    if route == SGLANG:
        body |= {"text" if is_text else "input_ids": prompt, "rid": name}
        body["sampling_params"] = {name_on(route, key): settings[key] for key in settings}
        return body | {"return_logprob": True, "top_logprobs_num": top}
    body["request_id"] = name
    if route == VLLM:
        return body | {"token_ids": prompt, "sampling_params": {"logprobs": top} | settings}
    if route == COMPLETIONS:
        body["prompt"] = prompt
    elif is_text:
        body["messages"] = [{"role": "user", "content": prompt}]
    else:
        body["prompt_token_ids"] = prompt
    body |= {"logprobs": top, "return_token_ids": True, "return_tokens_as_token_ids": True}
    return body | settings


def read_choices(route: str, reply: bytes) -> list[Choice]:
    """Of the body of a 200, streamed or not."""
    choices: defaultdict[int, Choice] = defaultdict(Choice)
    for message in _messages(reply):
        if route == SGLANG:
            for place, each in enumerate(message if isinstance(message, list) else [message]):
                choices[each.get("index", place)] = _sglang_choice(each)
            continue
        for piece in message["choices"]:
            _add_piece(choices[piece["index"]], piece)
        if "sglext" in message:
            choices[0].trace = message["sglext"]["routed_experts"]
    return [choices[index] for index in range(len(choices))]


def _messages(reply: bytes) -> Iterator[Any]:
    text = reply.decode()
    if not text.startswith("data: "):
        yield json.loads(text)
        return
    if not text.endswith("data: [DONE]\n\n"):
        raise StreamError("the stream has no end")
    for event in text.split("\n\n")[:-2]:
        message = json.loads(event.removeprefix("data: "))
        if "error" in message:
            raise StreamError(message["error"]["message"])
        yield message


def _sglang_choice(reply: Json) -> Choice:
    info = reply["meta_info"]
    return Choice(
        tokens=reply["output_ids"],
        logprobs=[triple[0] for triple in info["output_token_logprobs"]],
        tops=[{t[1]: t[0] for t in triples} for triples in info.get("output_top_logprobs", [])],
        text=reply["text"],
        finish=info["finish_reason"] and info["finish_reason"]["type"],
        versions=[span["version"] for span in info["weight_versions"]],
        trace=info.get("routed_experts"),
    )


def _add_piece(choice: Choice, piece: Json) -> None:
    choice.tokens += piece["token_ids"]
    scores = piece["logprobs"]
    if "content" in scores:
        choice.logprobs += [entry["logprob"] for entry in scores["content"]]
        lists = (entry["top_logprobs"] for entry in scores["content"])
        choice.tops += [{t["token_id"]: t["logprob"] for t in tops} for tops in lists if tops]
    else:
        choice.logprobs += scores["token_logprobs"]
        for tops in scores["top_logprobs"]:  # These hold the drawn token too, and always.
            choice.tops.append({int(name.removeprefix("token_id:")): tops[name] for name in tops})
    message = piece.get("message") or piece.get("delta") or {}
    choice.text += piece.get("text") or message.get("content", "")
    if piece["finish_reason"]:
        choice.finish = piece["finish_reason"]
        choice.versions = [span["version"] for span in piece["weight_versions"]]
        choice.trace = piece.get("routed_experts")
