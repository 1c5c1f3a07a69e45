"""ReplyParser, on what the published templates write and on what models get wrong."""

import json
import random
import re
import subprocess
from itertools import pairwise
from typing import NamedTuple

import pytest
from harness.locations import program, shared_data
from transformers.utils.chat_template_utils import render_jinja_template

QWEN = {"calls": "hermes", "reasoning": "qwen3"}
GLM = {"calls": "glm45", "reasoning": "glm45"}
ERNIE = {"calls": "ernie-x1", "reasoning": "ernie_x1"}
GRANITE = {"calls": "granite"}
DEFAULTS = {"template": "{{ 1 }}", "calls": "auto", "reasoning": "auto", "tools": None}
DEFAULTS |= {"prompt": "", "resumed": "", "stop": ""}


class Parts(NamedTuple):
    reasoning: str
    content: str
    calls: list  # Of [name, arguments].


def news_of(requests):
    """For each request, what each of its pieces and its end gave."""
    lines = "".join(json.dumps(DEFAULTS | request) + "\n" for request in requests)
    driver = program("reply_parser_driver")
    output = subprocess.run([driver], input=lines.encode(), stdout=subprocess.PIPE, check=True)
    return [[Parts(*news) for news in json.loads(line)] for line in output.stdout.splitlines()]


def parse_all(requests):
    joined = []
    for news in news_of(requests):
        reasoning, content, calls = zip(*news, strict=True)
        joined.append(Parts("".join(reasoning), "".join(content), [c for cs in calls for c in cs]))
    assert len(joined) == len(requests)
    return joined


def parse(text, **request):
    whole, by_character = parse_all([request | {"pieces": p} for p in ([text], list(text))])
    assert whole == by_character
    return whole


AWKWARD = '  naïve 世界 👩\u200d🚀 "a", \\ {[: <b> </tool_call> <tool_call> </think>\n\t\x00\n'
PROPERTIES = {
    "text": {"type": "string"},
    "zip": {"type": "string"},
    "quoted": {"type": "string"},
    "count": {"type": "integer"},
    "days": {"type": "array"},
    "at": {"type": "object"},
    "exact": {"type": "boolean"},
    "note": {"type": ["string", "null"]},
    "code": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "level": {"enum": ["1", "2"]},
    "mode": {"$ref": "#/$defs/Mode"},
    "alias": {"$ref": "#/$defs/Alias"},
    "version": {"type": ["integer", "string"]},
    "ratio": {"type": ["number", "string"]},
}
DEFINITIONS = {"Alias": {"anyOf": [{"$ref": "#/$defs/Mode"}]}, "Mode": {"const": "true"}}
PARAMETERS = {"properties": PROPERTIES, "$defs": DEFINITIONS}
TOOLS = [{"type": "function", "function": {"name": "look.up", "parameters": PARAMETERS}}]
ARGUMENTS = {"text": AWKWARD, "zip": "10115", "quoted": '"hi"', "count": 2**70, "days": [1, 2.0]}
ARGUMENTS |= {"at": {"name": "]", "z": None}, "exact": False, "note": None, "code": "7"}
ARGUMENTS |= {"level": "2", "mode": "true", "unlisted": 1e-07, "unlisted too": "seven"}
ARGUMENTS |= {"alias": "true", "version": "3.10", "ratio": 3.1}
CALLS = [["look.up", ARGUMENTS], ["now", {}], ["look.up", {"text": ""}]]


@pytest.mark.parametrize(
    ("name", "thinks"),
    [("Qwen3", True), ("Qwen3-Instruct-2507", False), ("GLM-4.5", True), ("GLM-4.7-Flash", True)],
)
def test_what_a_published_template_writes_comes_back(name, thinks):
    template = (shared_data() / "templates" / f"{name}.jinja").read_text()
    question = [{"role": "user", "content": "Is <think> a tag?"}]

    def render(messages, **variables):
        options = {"tools": TOOLS, "chat_template": template}
        return render_jinja_template([messages], **options, **variables)[0][0]

    requests, expected = [], []
    for reasoning in ["", "If a < b,\n\n<tool_call> it."][: 1 + thinks]:
        prompt = render(question, add_generation_prompt=True, enable_thinking=bool(reasoning))
        for content, calls in [("One\n\n <b> two", []), ("", CALLS), ("Wait.", CALLS[:1])]:
            answer = {"role": "assistant", "content": content, "reasoning_content": reasoning}
            answer["tool_calls"] = [{"function": {"name": n, "arguments": a}} for n, a in calls]
            chat = render([*question, answer], enable_thinking=bool(reasoning))
            assert chat.startswith(prompt)
            text = chat.removeprefix(prompt).removesuffix("<|im_end|>\n")
            requests += [{"template": template, "tools": TOOLS, "prompt": prompt, "pieces": [text]}]
            spelled = [[n, json.dumps(a, ensure_ascii=False)] for n, a in calls]
            expected.append((reasoning, content, spelled))
    assert parse_all(requests) == expected


@pytest.mark.parametrize(
    ("name", "calls"), [("granite-3.1", CALLS), ("ERNIE-4.5", []), ("SmolLM2", [])]
)
def test_templates_that_write_no_calls(name, calls):
    """Granite's only asks for its tag and a JSON list."""
    template = (shared_data() / "templates" / f"{name}.jinja").read_text()
    listed = json.dumps([{"name": n, "arguments": a} for n, a in CALLS], indent=4)
    text = f"<think>a</think><|tool_call|>{listed}"
    parts = parse(text, template=template)
    assert [[n, json.loads(a)] for n, a in parts.calls] == calls
    assert (parts.reasoning, parts.content) == ("", "<think>a</think>" if calls else text)


BODY = '{"name": "f", "arguments": {"a":1.50}}'
CALL = f"<tool_call>\n{BODY}\n</tool_call>"
F = ["f", '{"a":1.50}']
OPENED = {"prompt": "assistant\n<think>\n"}


@pytest.mark.parametrize(
    ("settings", "text", "expected"),
    [
        (ERNIE | OPENED, "a\n</think>\n\n<response>\nb\n</response>\n", ("a", "b", [])),
        (ERNIE | OPENED, "a\n</think>\nb </response>", ("a", "b </response>", [])),
        (ERNIE | OPENED, f"a\n</think>\n\n{CALL}\n\n{CALL}\n", ("a", "", [F, F])),
        (ERNIE | {"prompt": "</think>\n<response>\n"}, "b\n</response>", ("", "b", [])),
        ({"template": "{{ 1 }}<think><response>"}, "<response>b</response>", ("", "b", [])),
        (QWEN | OPENED, "<think>\na <think> </thi", ("a <think> </thi", "", [])),
        (QWEN, "\nb <think>a</think>\n", ("", "\nb <think>a</think>\n", [])),
        (QWEN, "<think></think><think>a</think>", ("", "<think>a</think>", [])),
        (QWEN, f"<think>{CALL}</think>", (CALL, "", [])),
        (QWEN, f"a<{CALL}\nb\n", ("", "a<\nb\n", [F])),
        (QWEN, f"Use <tool_call>:\n{CALL}", ("", "Use <tool_call>:", [F])),
        (QWEN, f'<tool_call>{{"\n</tool_call>{CALL}', ("", '<tool_call>{"\n</tool_call>', [F])),
        (QWEN, '<tool_call>{"arguments":{"a":1.50},"name":"\\u0066"}</tool_call>', ("", "", [F])),
        (QWEN, '<tool_call>{"name": "f"}</tool_call>', ("", "", [["f", "{}"]])),
        (QWEN | {"stop": "</tool_call>"}, f"<tool_call>\n{BODY}\n", ("", "", [F])),
        (QWEN | {"resumed": "<think>a\n<"}, "b</think>c", ("b", "c", [])),
        (QWEN | {"resumed": CALL + CALL[:20]}, CALL[20:], ("", "", [F])),
        (QWEN | {"resumed": CALL[:20]}, "\n?", ("", "\n?", [])),
        (GRANITE, f"<tool_call> [{BODY},{BODY}] Done.", ("", " Done.", [F, F])),
        ({"calls": "none", "template": "{{ 1 }}<tool_call>"}, CALL, ("", CALL, [])),
        ({"template": "{{ 1 }}<tool_call><function="}, CALL, ("", CALL, [])),
    ],
)
def test_tags_count_only_in_their_place(settings, text, expected):
    assert parse(text, **settings) == expected


def test_a_bare_value_that_does_not_fit_its_schema_is_kept():
    values = {"count": "many", "days": "3", "exact": "True", "at": "{}\x00", "x": "\ufeff1"}
    text = "".join(f"<arg_key>{k}</arg_key><arg_value>{v}</arg_value>" for k, v in values.items())
    odd_tools = [1, {"function": []}, {"name": "g", "parameters": {"properties": [{"type": {}}]}}]
    parts = parse(f"<tool_call>look.up{text}</tool_call>", tools=odd_tools + TOOLS, **GLM)
    assert json.loads(parts.calls[0][1]) == values | {"days": 3}


BAD_OBJECTS = ["", "{}", "7", f"[{BODY}]", BODY[:-1], BODY + "}", BODY + "\x00", f"{BODY} {BODY}"]
BAD_OBJECTS += ['{"name": 1}', '{"name": ""}', "{'name': 'f'}", '{"name": "f", "name": "g"}']
BAD_OBJECTS += ['{"name": "f", "arguments": [1]}', '{"name": "f", "parameters": {"a": 1}}']
BAD_PAIRS = ["", BODY, "f g", "f<arg_key>a</arg_key>", "f<arg_value>1</arg_value>"]
BAD_PAIRS += ["f<arg_key>a</arg_key><arg_value>1", "f<arg_key>a</arg_key><arg_value></arg_value>?"]
BAD_LISTS = ["", "[]", "]", BODY, f"[{BODY}", f"[{BODY}, 1]", f"[[{BODY}]]", f"so [{BODY}]"]


@pytest.mark.parametrize(
    ("settings", "texts"),
    [
        (QWEN, [f"a\n<tool_call>\n{body}\n</tool_call>\n" for body in BAD_OBJECTS]),
        (QWEN, [CALL[:length] for length in range(len(CALL))]),
        (GLM, [f"a\n<tool_call>{body}</tool_call>\n" for body in BAD_PAIRS]),
        (GRANITE, [f"a\n<|tool_call|>{body}\n" for body in BAD_LISTS]),
    ],
)
def test_malformed_and_unfinished_calls_stay_text(settings, texts):
    parsed = parse_all([settings | {"pieces": [text]} for text in texts])
    assert parsed == [("", text, []) for text in texts]


def test_text_comes_out_as_soon_as_it_is_certain():
    pieces = ["<think>a", "\n", "b</", "think>c <t", "ree>", CALL[:-1], ">"]
    (news,) = news_of([QWEN | {"pieces": pieces}])
    assert [parts.reasoning for parts in news] == ["a", "", "\nb", "", "", "", "", ""]
    assert [parts.content for parts in news] == ["", "", "", "c ", "<tree>", "", "", ""]
    assert [parts.calls for parts in news] == [[]] * 6 + [[F], []]


@pytest.mark.parametrize("settings", [QWEN, GLM, ERNIE, GRANITE])
def test_any_text_gives_the_same_parts_however_it_is_cut_and_loses_nothing(settings):
    """Each @ becomes a number of its own, which must come out once, and in order."""
    names = ["think", "response", "tool_call", "arg_key", "arg_value"]
    words = [f"<{slash}{name}>" for name in names for slash in ("", "/")] + list('<>"\\[]{}\n é@@@')
    body = '{"name": "f@", "arguments": {"@": "@"}}'
    words += ["<|tool_call|>", "</", "<t", body, f"<|tool_call|>[{body}]"]
    words += [f"<tool_call>{body}</tool_call>"]
    words += ["<tool_call>f@<arg_key>@</arg_key><arg_value>@</arg_value></tool_call>"]
    chance = random.Random(8)
    wholes, cuts, counts = [], [], []
    for _ in range(300):
        first, *rest = "".join(chance.choices(words, k=chance.randrange(20))).split("@")
        text = first + "".join(f"#{number}#{part}" for number, part in enumerate(rest))
        request = settings | chance.choice([{}, {}, OPENED])
        places = sorted(chance.choices(range(len(text) + 1), k=chance.randrange(30)))
        wholes.append(request | {"pieces": [text]})
        cuts.append(request | {"pieces": [text[a:b] for a, b in pairwise([0, *places, None])]})
        counts.append(len(rest))
    parsed = parse_all(wholes)
    assert parse_all(cuts) == parsed
    for parts, count in zip(parsed, counts, strict=True):
        numbers = [[int(n) for n in re.findall(r"#(\d+)#", str(part))] for part in parts]
        assert all(some == sorted(some) for some in numbers)
        assert sorted(n for some in numbers for n in some) == list(range(count))
        assert all(isinstance(json.loads(arguments), dict) for _, arguments in parts.calls)
    assert sum(bool(parts.calls) for parts in parsed) > 20


@pytest.mark.parametrize("settings", [QWEN, GLM, GRANITE])
def test_long_repetitions_neither_hang_nor_overflow_the_stack(settings):
    nested = "<tool_call>" + "[" * 500_000 + "]" * 499_999 + " ?]</tool_call>"
    texts = [nested, "<tool_call>" * 100_000, "<tool_call>" + "\n" * 1_000_000, "<" * 1_000_000]
    parsed = parse_all([settings | {"pieces": [text]} for text in texts])
    assert [parts == ("", text, []) for parts, text in zip(parsed, texts, strict=True)] == [
        True
    ] * 4
