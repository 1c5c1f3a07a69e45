"""ChatTemplate against transformers' apply_chat_template, reading the same folder."""

import copy
import itertools
import json
from unittest import mock

import pytest
from harness.locations import EMBEDDED_MODEL, shared_data
from text.template_driver import HELLO, NOW, render, render_all
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, arguments):
    return {"id": "call_1", "type": "function", "function": {"name": name, "arguments": arguments}}


AWKWARD = " \u3000naïve e\u0301 世界 👩\u200d🚀 <b>&\"'\\ {{ x }}\r\n\t\x00\x85\xa0\n"
CITY = {"type": "string", "description": AWKWARD, "enum": ["北京", "Zürich"]}
DAYS = {"type": "array", "items": {"type": "number", "minimum": 1e-07}, "default": []}
PARAMETERS = {"type": "object", "properties": {"city": CITY, "days": DAYS}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "now", "parameters": {}, "strict": True}},
]
CALLS = [
    call("weather", {"city": AWKWARD, "days": [1, 2.0, 1e22], "id": 2**63, "at": {"z": None}}),
    call("now", {}),
]
PARTS = [{"type": "text", "text": "One. "}, {"type": "image"}, {"type": "text", "text": "Two."}]
CONVERSATIONS = [
    HELLO,
    [say("system", "Be brief.")],
    [say("system", AWKWARD), say("user", AWKWARD), say("assistant", AWKWARD), say("user", "")],
    [*HELLO, say("assistant", ""), say("system", "Late."), say("user", "More /nothink")],
    [*HELLO, say("assistant", "<think>\nHm.\n</think>\n\nHi."), *HELLO],
    [*HELLO, say("assistant", "\n<think>a</think>b</think>\n\nHi.")],
    [*HELLO, say("assistant", "Hi.", reasoning_content="\nHm.\n"), *HELLO] * 2,
    [*HELLO, say("assistant", "Hi.", reasoning_content=" Hm. ")],
    [*HELLO, say("assistant", "", tool_calls=CALLS), say("tool", "{}"), say("tool", AWKWARD)],
    [*HELLO, say("assistant", "Wait.", tool_calls=CALLS[:1]), say("tool", "9"), *HELLO],
    [*HELLO, say("assistant", None, tool_calls=CALLS), say("tool", [{"output": "a"}, {"b": 1.0}])],
    [*HELLO, {"role": "assistant", "tool_calls": CALLS}, say("assistant", "", tool_calls=None)],
    [*HELLO, say("assistant", "Hi."), say("user", "<tool_response>9</tool_response>")],
    [say("system", PARTS), say("user", PARTS), say("assistant", PARTS)],
    [say("user", ["plain", *PARTS]), say("developer", "A role that few know.")],
]
VARIABLES = [
    {},
    {"enable_thinking": False, "clear_thinking": False, "cls_token": "<mine>"},
    {
        "enable_thinking": True,
        "documents": [{"title": "A", "text": AWKWARD}, {"title": "B", "text": "b"}],
        "controls": {"citations": True, "hallucinations": True},
    },
]


def as_a_client_sends(messages):
    messages = [copy.deepcopy(message) for message in messages]
    for message in messages:
        for each in message.get("tool_calls") or []:
            each["function"]["arguments"] = json.dumps(each["function"]["arguments"])
    return messages


def write_folder(folder, files):
    Tokenizer(models.BPE()).save(str(folder / "tokenizer.json"))
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def assert_renders_as_transformers(folder, conversations=CONVERSATIONS):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)

    def reference(messages, variables, **arguments):
        with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
            clock.now.return_value = NOW
            try:
                return tokenizer.apply_chat_template(
                    messages, tokenize=False, **arguments, **variables
                )
            except Exception:
                return None

    cases = [
        {"messages": chat, "tools": tools, "add_generation_prompt": prompt, "variables": variables}
        for chat, tools, prompt, variables in itertools.product(
            conversations, [None, [], TOOLS], [False, True], VARIABLES
        )
    ]
    answers = render_all(
        [
            case | {"folder": folder, "messages": as_a_client_sends(case["messages"])}
            for case in cases
        ]
    )
    for case, answer in zip(cases, answers, strict=True):
        assert answer.get("text") == reference(**case), (case, answer)
    assert sum("text" in answer for answer in answers) > len(cases) / 2


def published(pattern):
    paths = sorted(shared_data().glob(pattern))
    assert paths
    return paths


def test_every_published_template(tmp_path):
    for path in published("templates/*.jinja"):
        assert_renders_as_transformers(
            write_folder(tmp_path, {"chat_template.jinja": path.read_text()})
        )


def test_every_published_tokenizer_config(tmp_path):
    for path in published("configs/*/tokenizer_config.json"):
        folder = write_folder(tmp_path, {path.name: path.read_text()})
        if json.loads(path.read_text()).get("chat_template"):
            assert_renders_as_transformers(folder)
        else:
            assert render(folder=folder) == {"text": None}


def test_the_embedded_models_template():
    assert_renders_as_transformers(EMBEDDED_MODEL)


def test_a_long_conversation_stays_within_the_limits():
    messages = [*HELLO, say("assistant", "Hi.")] * 10_000
    for path in published("templates/*.jinja"):
        assert render(flag=path, messages=messages)["text"].count("Hello") == 10_000


def test_a_template_that_gathers_a_long_conversation_in_one_string_has_the_work_for_it():
    flag = (
        "{% set all = namespace(text='') %}{% for message in messages %}"
        "{% set all.text = all.text + message.content|trim %}{% endfor %}{{ all.text }}"
    )
    messages = [say("user", "Hello" * 200)] * 2000
    assert render(flag=flag, messages=messages)["text"].count("Hello") == 400_000


SHOW = "{{ bos_token, eos_token, pad_token, image_token, add_bos_token, tools, documents }}"
ADDED = {"__type": "AddedToken", "content": "</s>", "special": True}
NAMED = [{"name": name, "template": name} for name in ["rag", "default", "tool_use"]]
FOLDERS = {
    "tokens as strings and objects": {
        "tokenizer_config.json": {
            "chat_template": SHOW,
            "bos_token": "<s>",
            "eos_token": ADDED,
            "pad_token": None,
            "add_bos_token": True,
            "extra_special_tokens": {"image_token": "<image>"},
        }
    },
    "a special tokens map": {
        "tokenizer_config.json": {"chat_template": SHOW, "bos_token": "<old>"},
        "special_tokens_map.json": {"bos_token": "<s>", "eos_token": {"content": "</s>"}},
    },
    "a list of templates": {"tokenizer_config.json": {"chat_template": NAMED}},
    "files before the config": {
        "tokenizer_config.json": {"chat_template": "config"},
        "chat_template.jinja": "file\r\n\r\n",
        "additional_chat_templates/tool_use.jinja": "tools",
    },
    "the clock": {"chat_template.jinja": "{{ strftime_now('%-d %b %Y %A %H:%M:%S.%f%z%Z %%f') }}"},
}


@pytest.mark.parametrize("name", FOLDERS)
def test_reads_a_folder_as_transformers_does(tmp_path, name):
    assert_renders_as_transformers(write_folder(tmp_path, FOLDERS[name]), [HELLO])


def test_the_flag_is_a_file_or_a_text_and_wins(tmp_path):
    config = {"chat_template": "{% broken", "bos_token": "<s>"}
    write_folder(tmp_path, {"tokenizer_config.json": config, "mine": "{{ bos_token }}file"})
    assert render(folder=tmp_path, flag=tmp_path / "mine") == {"text": "<s>file"}
    assert render(folder=tmp_path, flag="{{ bos_token }}text") == {"text": "<s>text"}
    for flag, message in [("absent.jinja", "no such file"), ("{% if %}", "line 1")]:
        answer = render(folder=tmp_path, flag=flag)
        assert answer["kind"] == "config"
        assert "--chat-template" in answer["error"] and message in answer["error"]


@pytest.mark.parametrize(
    "files",
    [
        {"chat_template.jinja": "{% if %}"},
        {"chat_template.jinja": ""},
        {"chat_template.jinja": "version https://git-lfs.github.com/spec/v1"},
        {"tokenizer_config.json": {"chat_template": 3}},
        {"tokenizer_config.json": {"chat_template": [{"name": "default"}]}},
    ],
)
def test_a_bad_file_is_named(tmp_path, files):
    answer = render(folder=write_folder(tmp_path, files))
    assert answer["kind"] == "file"
    assert next(iter(files)) in answer["error"]


def test_a_model_may_have_no_template(tmp_path):
    assert render(folder=tmp_path) == {"text": None}


def calling(arguments):
    return [*HELLO, say("assistant", "", tool_calls=[call("f", arguments)])]


@pytest.mark.parametrize(
    ("sent", "parsed"), [("", {}), ('{"b": 1, "a": 1e2, "b": 100000000000000000000000}', None)]
)
def test_arguments_are_parsed_as_python_does(sent, parsed):
    flag = "{{ messages[1].tool_calls[0].function.arguments }}"
    expected = json.loads(sent) if parsed is None else parsed
    assert render(flag=flag, messages=calling(sent)) == {"text": str(expected)}


ARGUMENTS = "messages[1].tool_calls[0].function.arguments"


def test_arguments_are_bounded_as_they_are_parsed():
    numbers = "[" + "0," * 10**6 + "0]"
    answer = render(flag="{{ 1 }}", messages=calling("[" + ",".join([numbers] * 12) + "]"))
    assert (answer["field"], "more than 512 MiB" in answer["error"]) == (ARGUMENTS, True)


@pytest.mark.parametrize(
    ("request_", "field"),
    [
        ({"messages": []}, "messages"),
        ({"messages": "Hello"}, "messages"),
        ({"messages": [*HELLO, "Hello"]}, "messages[1]"),
        ({"messages": [{"content": "Hello"}]}, "messages[0]"),
        ({"messages": [say("user", json.loads("[" * 300 + "]" * 300))]}, "messages[0]"),
        ({"messages": [say("assistant", "", tool_calls="f")]}, "messages[0]"),
        ({"messages": [say("assistant", "", tool_calls=["f"])]}, "messages[0].tool_calls[0]"),
        ({"messages": calling("{'a': 1}")}, ARGUMENTS),
        ({"messages": calling("[" * 1_000_000)}, ARGUMENTS),
        ({"tools": {"name": "f"}}, "tools"),
        ({"tools": ["f"]}, "tools"),
        ({"variables": [1]}, "chat_template_kwargs"),
        ({"variables": {"messages": []}}, "chat_template_kwargs"),
        ({"flag": "{{ raise_exception('Roles must alternate') }}"}, "messages"),
        ({"flag": "{{ messages[0].content + 1 }}"}, "messages"),
    ],
)
def test_a_bad_request_names_its_field(request_, field):
    answer = render(**{"flag": "{{ 1 }}"} | request_)
    assert (answer["kind"], answer["field"]) == ("request", field)
    assert f"`{field}`" in answer["error"]
