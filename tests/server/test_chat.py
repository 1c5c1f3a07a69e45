import pytest
from server.calls import CHAT, CONTEXT, EOS, QUESTION, error_of, pieces_of, stream


def chat(server, **fields):
    return server.post(CHAT, **{"messages": QUESTION, "return_token_ids": True} | fields)


def test_the_openai_client_gets_an_answer(server, tokenizer):
    reply = server.openai.chat.completions.create(model="sums", messages=QUESTION, temperature=0)
    type(reply).model_validate(reply.to_dict(), strict=True)
    (choice,) = reply.choices
    assert choice.message.content.startswith("The sum of 27 and 45 is ")
    assert choice.finish_reason == "stop"
    assert reply.usage.completion_tokens == len(tokenizer.encode(choice.message.content)) + 1
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens


def test_the_openai_client_assembles_a_stream(server):
    request = {"model": "sums", "messages": QUESTION, "n": 3, "seed": 5, "max_tokens": 30}
    request |= {"logprobs": True, "top_logprobs": 2, "extra_body": {"min_tokens": 30}}
    whole = server.openai.chat.completions.create(**request)
    *chunks, last = server.openai.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    for chunk in [*chunks, last]:
        type(chunk).model_validate(chunk.to_dict(), strict=True)
    assert (last.choices, last.usage) == ([], whole.usage)
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert [part.delta.role for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
        assert [e for part in parts for e in part.logprobs.content] == choice.logprobs.content


def test_models_lists_the_name_and_the_context(server):
    (card,) = server.openai.models.list()
    assert (card.id, card.max_model_len) == ("sums", CONTEXT)


@pytest.mark.parametrize("name", [None, "default", "unknown", "sums"])
def test_model_names_that_trainers_send(server, name):
    assert chat(server, model=name, max_tokens=1)["model"] == "sums"


def test_another_model_is_not_found(server):
    error = error_of(server.http.post(CHAT, json={"messages": QUESTION, "model": "gpt"}), 404)
    assert error["param"] == "model"
    assert "sums" in error["message"]


@pytest.mark.parametrize("add_generation_prompt", [True, False])
def test_the_prompt_is_that_of_transformers(server, tokenizer, add_generation_prompt):
    messages = [
        {"role": "system", "content": "Be brief ✓"},
        *QUESTION,
        {"role": "assistant", "content": "72"},
        {"role": "user", "content": "Add 1 and 2."},
    ]
    options = {"add_generation_prompt": add_generation_prompt}
    reply = chat(server, messages=messages, max_tokens=1, **options)
    expected = tokenizer.apply_chat_template(messages, **options)["input_ids"]
    assert reply["prompt_token_ids"] == expected


def test_text_parts_and_null_content_become_strings(server):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    given = [{"role": "user", "content": parts}, {"role": "assistant", "content": None}]
    plain = [{"role": "user", "content": "a\nb"}, {"role": "assistant", "content": ""}]
    replies = [chat(server, messages=messages, max_tokens=1) for messages in (given, plain)]
    assert replies[0]["prompt_token_ids"] == replies[1]["prompt_token_ids"]


def test_ids_come_in_both_forms_and_hold_the_stop_token(server, tokenizer):
    reply = chat(server, temperature=0, logprobs=True)
    (choice,) = reply["choices"]
    message = choice["message"]
    assert choice["token_ids"] == [*tokenizer.encode(message["content"]), EOS]
    assert message["completion_token_ids"] == choice["token_ids"]
    assert message["prompt_token_ids"] == reply["prompt_token_ids"]
    spelled = b"".join(bytes(entry["bytes"]) for entry in choice["logprobs"]["content"])
    assert spelled.decode() == message["content"] + "</s>"

    events = stream(server, CHAT, messages=QUESTION, temperature=0, return_token_ids=True)
    pieces = pieces_of(events, 0)
    assert events[0]["prompt_token_ids"] == reply["prompt_token_ids"]
    assert pieces[0]["delta"]["prompt_token_ids"] == reply["prompt_token_ids"]
    assert [i for p in pieces for i in p["token_ids"]] == choice["token_ids"]
    assert [i for p in pieces for i in p["delta"]["completion_token_ids"]] == choice["token_ids"]


@pytest.mark.parametrize("field", ["prompt_token_ids", "input_ids"])
def test_ids_replace_the_messages_and_a_reply_can_be_resumed(server, field):
    reply = chat(server, seed=3, max_tokens=12)
    output = reply["choices"][0]["token_ids"]
    ids = {field: reply["prompt_token_ids"], "completion_token_ids": output[:4]}
    resumed = chat(server, messages=[], seed=3, max_completion_tokens=8, max_tokens=1, **ids)
    assert resumed["choices"][0]["token_ids"] == output[4:]
