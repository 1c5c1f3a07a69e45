"""An agent's rollout through the `openai` client, on a model that is built to follow a script."""

import json
from itertools import pairwise

import numpy as np
import pytest
from e2e.random_models import TINY, damped, make_model
from harness import EMBEDDED_MODEL, serve
from openai.lib.streaming.chat import ChatCompletionStreamState
from server.calls import CHAT, COMPLETIONS, EOS
from tokenizers import AddedToken, Tokenizer
from waybill import routing_shape, trace_from_reply

# Qwen's syntax. Each turn starts with a token of its own, and in the second the prompt opens the
# reasoning.
TEMPLATE = r"""
{{- tools | tojson }}
{%- set turns = namespace(done=0) %}
{%- for message in messages %}
  {%- if message.role == "assistant" %}
    {{- "<|turn " ~ turns.done ~ "|>" }}
    {%- if message.reasoning_content %}
      {{- "<think>\n" + message.reasoning_content + "\n</think>\n\n" }}
    {%- endif %}
    {{- message.content }}
    {%- for call in message.tool_calls or [] %}
      {{- "\n" if message.content or not loop.first }}
      {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
      {{- call.function.arguments | tojson + "}\n</tool_call>" }}
    {%- endfor %}
    {{- "</s>" }}
    {%- set turns.done = turns.done + 1 %}
  {%- else %}
    {{- "\n" + message.role + ": " + message.content }}
  {%- endif %}
{%- endfor %}
{{- "<|turn " ~ turns.done ~ "|>" ~ ("<think>\n" if turns.done == 1 else "") }}"""

# Each piece is a token, and leads to the next. Whole tags are special tokens, as Granite's is.
SPECIAL = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
SCRIPT = [
    '<|turn 0|>^<think>^\nI must ^add.\n^</think>^\n\nAdding.\n^<tool_call>^\n{"name": "add", '
    '^"arguments": {"a": 27, ^"b": 45}}\n^</tool_call>',
    '<|turn 1|><think>\n^Two more.\n</th^ink>\n\n<tool^_call>\n{"name": "add", "arguments": '
    '{"a": 72^, "b": 1}}\n</tool_call>\n<tool_call>\n{"na^me": "max", "arguments": {"a": 72, '
    '"b": 2}}\n</tool_call^>',
    "<|turn 2|>^It is ^73 ✓",
]
TURNS = [turn.split("^") for turn in SCRIPT]
SAID = [
    ("I must add.", "Adding.", [("add", {"a": 27, "b": 45})], "tool_calls"),
    ("Two more.", "", [("add", {"a": 72, "b": 1}), ("max", {"a": 72, "b": 2})], "tool_calls"),
    (None, "It is 73 ✓", [], "stop"),
]
FUNCTIONS = {"add": lambda a, b: a + b, "max": lambda a, b: max(a, b)}
TOOLS = [{"type": "function", "function": {"name": name}} for name in FUNCTIONS]
QUESTION = [{"role": "user", "content": "What is 27 + 45 + 1?"}]


@pytest.fixture(scope="module")
def actor(tmp_path_factory):
    """A random MoE whose head gives each piece's successor. Its routes depend on the context."""
    folder = tmp_path_factory.mktemp("actor")
    tokenizer = Tokenizer.from_file(str(EMBEDDED_MODEL / "tokenizer.json"))
    pieces = [piece for turn in TURNS for piece in turn] + ["<|turn 1|>"]
    tokenizer.add_tokens([AddedToken(p, special=p in SPECIAL, normalized=False) for p in pieces])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    settings = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    settings |= {"vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": 1024}
    model = make_model("qwen3_moe", TINY | settings | {"eos_token_id": EOS})
    model.model.norm.weight.fill_(1)
    model.lm_head.weight.zero_()
    for turn in TURNS:
        for token, successor in pairwise([*map(tokenizer.token_to_id, turn), EOS]):
            model.lm_head.weight[successor] += model.model.embed_tokens.weight[token]
    with damped(model, routed=0.25, others=0.25):
        model.save_pretrained(folder)
    return folder, tokenizer, routing_shape(model)


@pytest.fixture(scope="module")
def agent(actor):
    with serve(actor[0], "--enable-return-routed-experts", "--threads", 1) as running:
        yield running


def ask(server, messages=QUESTION, **extra):
    request = {"model": "default", "messages": messages, "tools": TOOLS, "max_tokens": 20}
    return server.openai.chat.completions.create(**request, extra_body=extra)


def said(choice):
    message = choice.message
    functions = [call.function for call in message.tool_calls or []]
    calls = [(function.name, json.loads(function.arguments)) for function in functions]
    return getattr(message, "reasoning_content", None), message.content, calls, choice.finish_reason


def results_of(message):
    results = []
    for call in message.tool_calls or []:
        value = FUNCTIONS[call.function.name](**json.loads(call.function.arguments))
        results.append({"role": "tool", "tool_call_id": call.id, "content": str(value)})
    return results


@pytest.mark.parametrize("sends_ids", [False, True])
def test_the_traces_of_a_rollouts_turns_join_into_the_whole(agent, actor, sends_ids):
    _, tokenizer, shape = actor
    messages, tokens, traces, prompt_ids = list(QUESTION), [], [], None
    for turn, expected in enumerate(SAID):
        reply = ask(
            agent,
            messages,
            prompt_token_ids=prompt_ids,
            return_token_ids=True,
            return_routed_experts=True,
            routed_experts_start_len=sum(map(len, traces)),
        )
        type(reply).model_validate(reply.to_dict(), strict=True)
        (choice,) = reply.choices
        assert said(choice) == expected
        assert reply.prompt_token_ids[: len(tokens)] == tokens
        tokens = reply.prompt_token_ids + choice.token_ids
        traces.append(trace_from_reply(reply, shape))
        results = results_of(choice.message)
        if not sends_ids:
            messages += [choice.message, *results]
        elif results:
            text = "".join(f"\ntool: {result['content']}" for result in results)
            prompt_ids = tokens + tokenizer.encode(text + TURNS[turn + 1][0]).ids

    request = {"max_tokens": 1, "return_routed_experts": True, "cache_salt": f"cold {sends_ids}"}
    whole = agent.post(COMPLETIONS, prompt=tokens[:-1], **request)
    assert whole["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    np.testing.assert_array_equal(np.concatenate(traces), trace_from_reply(whole, shape))
    assert len(np.unique(np.concatenate(traces))) == shape.num_experts


@pytest.mark.parametrize(
    "speculation",
    [[], ["--speculative-config", '{"method": "ngram", "num_speculative_tokens": 3}']],
)
def test_the_clients_accumulator_makes_the_whole_reply_of_a_stream(actor, speculation):
    # The script in the prompt gives the n-gram drafts something to find.
    messages = [{"role": "user", "content": "".join(SCRIPT).replace("^", "")}]
    request = {"model": "default", "tools": TOOLS, "n": 2, "logprobs": True, "top_logprobs": 2}
    request |= {"max_tokens": 20, "extra_body": {"return_token_ids": True}}
    with serve(actor[0], "--threads", 1, *speculation) as server:
        create = server.openai.chat.completions.create
        for expected in SAID:
            whole = create(messages=messages, **request)
            state, ids, scores = ChatCompletionStreamState(), [[], []], [[], []]
            for chunk in create(messages=messages, **request, stream=True):
                type(chunk).model_validate(chunk.to_dict(), strict=True)
                for part in chunk.choices:
                    ids[part.index] += part.token_ids
                    scores[part.index] += part.logprobs.content
                state.handle_chunk(chunk)
            streamed = state.get_final_completion().choices
            assert [said(choice) for choice in [*whole.choices, *streamed]] == [expected] * 4
            assert ids == [choice.token_ids for choice in whole.choices]
            assert scores == [choice.logprobs.content for choice in whole.choices]
            calls = [c for choice in streamed for c in choice.message.tool_calls or []]
            assert len({call.id for call in calls}) == 2 * len(expected[2])
            messages += [whole.choices[0].message, *results_of(whole.choices[0].message)]


BODY = '\n{"name": "add", "arguments": {"a": 27, "b": 45}}\n'


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"tool_choice": "none"}, ("I must add.", f"Adding.\n{BODY}", [], "stop")),
        ({"tools": None}, ("I must add.", f"Adding.\n{BODY}", [], "stop")),
        ({"separate_reasoning": False}, (None, "\nI must add.\n\n\nAdding.", *SAID[0][2:])),
        ({"max_tokens": 2}, ("I must ", "", [], "length")),
        ({"max_tokens": 9}, ("I must add.", f"Adding.\n<tool_call>{BODY}", [], "length")),
        ({"max_tokens": 10}, (*SAID[0][:3], "length")),
    ],
)
def test_a_request_can_turn_parsing_off_or_cut_a_call_short(agent, fields, expected):
    assert said(ask(agent, **fields).choices[0]) == expected


def test_a_closing_tag_may_be_the_stop(agent, actor):
    reply = ask(agent, stop_token_ids=[actor[1].token_to_id("</tool_call>")])
    assert said(reply.choices[0]) == SAID[0]
    reply = ask(agent, [*QUESTION, reply.choices[0].message], stop="</tool_call>")
    assert said(reply.choices[0]) == ("Two more.", "", SAID[1][2][:1], "tool_calls")


def test_a_resumed_reply_finishes_its_call(agent):
    first = ask(agent, max_tokens=8, return_token_ids=True)
    ids = {"prompt_token_ids": first.prompt_token_ids, "tools": None}
    rest = ask(agent, **ids, completion_token_ids=first.choices[0].token_ids)
    assert said(rest.choices[0]) == (None, "", *SAID[0][2:])


def test_flags_overrule_the_template(actor):
    flags = ["--tool-call-parser", "glm45", "--reasoning-parser", "none"]
    with serve(actor[0], *flags, "--enable-auto-tool-choice", "--threads", 1) as server:
        reply = server.post(CHAT, messages=QUESTION, tools=TOOLS, skip_special_tokens=False)
    message = {"role": "assistant", "content": "".join(TURNS[0][1:])}
    assert reply["choices"][0]["message"] == message
