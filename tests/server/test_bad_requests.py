import json

import openai
import pytest
from dialects import ROUTES, name_on, request_body
from server.calls import (
    CHAT,
    COMPLETIONS,
    CONTEXT,
    ENDLESS,
    PROMPT,
    QUESTION,
    VOCABULARY,
    complete,
    error_of,
    wait_until,
)

BAD_SETTINGS = [
    ("top_k", 0.5),
    ("seed", 2**64),
    ("temperature", float("nan")),
    ("temperature", -1),
    ("temperature", 1e300),
    ("temperature", "hot"),
    ("top_p", 1.5),
    ("min_p", -0.1),
    ("repetition_penalty", 0),
    ("presence_penalty", 3),
    ("n", 0),
    ("n", 1025),
    ("max_tokens", -1),
    ("min_tokens", 5),
    ("stop", [1]),
    ("stop", ["x"] * 257),
    ("stop", "x" * 4097),
    ("stop_token_ids", [-1]),
    ("stop_token_ids", [VOCABULARY]),
    ("stop_token_ids", [3] * 4097),
    ("logit_bias", {"-1": 1}),
    ("logit_bias", {str(VOCABULARY): 1}),
    ("logit_bias", {"3x": 1}),
    ("logit_bias", {"3": "up"}),
]
BAD_ON_BOTH_ROUTES = [
    ("max_completion_tokens", True),
    ("stream", "yes"),
    ("stream_options", []),
    ("prompt_token_ids", [-1]),
    ("input_ids", [1, VOCABULARY]),
    ("completion_token_ids", [2**32]),
    ("logprobs", 1025),
    ("top_logprobs", 2),
    ("prompt_logprobs", -1),
    ("cache_salt", "x" * 1025),
    ("user", 7),
    ("best_of", 2),
    ("use_beam_search", True),
    ("lora_path", "adapter"),
    ("bad_words", ["x"]),
    ("guided_json", {"type": "object"}),
    ("response_format", {"type": "json_object"}),
    ("chat_template", "{{ 1 }}"),
    ("return_routed_experts", True),
]
BAD_FIELDS = [
    *[(path, *case) for path in (CHAT, COMPLETIONS) for case in BAD_ON_BOTH_ROUTES],
    *[
        (COMPLETIONS, "prompt", value)
        for value in (None, "", [], [[]], 5, [-1], [VOCABULARY], [1, "a"], ["a", 1], ["a"] * 8193)
    ],
    *[
        (CHAT, "messages", value)
        for value in (None, [], "hi", ["hi"], [None], [{"content": "hi"}], [{"role": "user"}])
    ],
    (CHAT, "messages", [{"role": "user", "content": [{"type": "image_url"}]}]),
    (CHAT, "tools", "all"),
    (CHAT, "tool_choice", "required"),
    (CHAT, "tool_choice", {"type": "function", "function": {"name": "f"}}),
    (CHAT, "chat_template_kwargs", 3),
]


@pytest.mark.parametrize("route", ROUTES)
def test_a_bad_setting_or_token_id_is_named_on_every_route(server, route):
    def refusal(prompt, **settings):
        body = request_body(route, prompt, stream=True, **{"max_tokens": 2} | settings)
        error = error_of(server.http.post(route, content=json.dumps(body)))
        assert len(error["message"]) < 400
        return error

    for setting, value in BAD_SETTINGS:
        error, name = refusal([5], **{setting: value}), name_on(route, setting)
        assert error["param"].removeprefix("sampling_params.").startswith(name), (error, value)
        assert name in error["message"]
    for prompt in [], [-1], [5, VOCABULARY], [0.5]:
        error = refusal(prompt)
        assert error["param"] and error["param"] in error["message"]


@pytest.mark.parametrize(("path", "field", "value"), BAD_FIELDS, ids=lambda case: str(case)[:24])
def test_a_bad_field_is_named(server, path, field, value):
    body = {"messages": QUESTION} if path == CHAT else {"prompt": PROMPT}
    body |= {"max_tokens": 2, "stream": True, field: value}
    error = error_of(server.http.post(path, content=json.dumps(body)))
    assert error["param"].startswith(field)
    assert field in error["message"]
    assert len(error["message"]) < 400


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"null", b'{"prompt": "a"', b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}'],
)
def test_a_body_that_is_no_json_object(server, body):
    assert "JSON" in error_of(server.http.post(COMPLETIONS, content=body))["message"]


@pytest.mark.parametrize(("depth", "status"), [(128, 200), (129, 400), (10**6, 400)])
def test_nesting_is_bounded(server, depth, status):
    nested = "[" * (depth - 1) + "]" * (depth - 1)
    body = f'{{"prompt": "a", "max_tokens": 1, "extra": {nested}}}'
    assert server.http.post(COMPLETIONS, content=body).status_code == status


def test_of_repeated_keys_the_last_counts(server):
    body = '{"prompt": "a", "max_tokens": 9, "ignore_eos": true, "max_tokens": 2}'
    assert server.http.post(COMPLETIONS, content=body).json()["usage"]["completion_tokens"] == 2


@pytest.mark.parametrize("prompt", [[5] * CONTEXT, [5] * (CONTEXT + 1), "7" * 3000, " " * 200_000])
def test_an_overlong_prompt_names_the_context_length(server, prompt):
    with pytest.raises(openai.BadRequestError, match="context length"):
        server.openai.completions.create(model="sums", prompt=prompt)


def test_one_bad_prompt_ends_its_whole_batch(server):
    body = ENDLESS | {"prompt": [[5], [5] * CONTEXT], "stream": True}
    assert "context length" in error_of(server.http.post(COMPLETIONS, json=body))["message"]


@pytest.mark.parametrize("multiplied", [{"n": 1024}, {"stop": ["x" * 4096] * 256}])
def test_a_batch_cannot_multiply_a_request_without_bound(server, multiplied):
    response = server.http.post(COMPLETIONS, json={"prompt": [[5]] * 8192} | multiplied)
    assert "split the batch" in error_of(response)["message"]


def test_null_and_neutral_values_change_nothing(server):
    nulls = {field: None for field, _ in BAD_SETTINGS + BAD_ON_BOTH_ROUTES}
    neutral = {"best_of": 1, "use_beam_search": False, "bad_words": [], "stop": [""]}
    neutral |= {"response_format": {"type": "text"}, "seed": 2, "max_tokens": 24}
    assert complete(server, **nulls | neutral) == complete(server, seed=2)


def test_unknown_fields_are_logged_once_and_only_so_many(server):
    for _ in range(2):
        complete(server, **{"odd\nname": 1})
    complete(server, **{f"many_{i}": 1 for i in range(300_000)})
    wait_until(lambda: "many_100" in server.log)
    assert server.log.count('"odd\\nname"') == 1
    assert server.log.count("many_") <= 256


def test_unknown_routes_and_methods(server):
    assert COMPLETIONS in error_of(server.http.get("/version"), 404)["message"]
    assert "POST" in error_of(server.http.get(COMPLETIONS), 405)["message"]
