"""The package reads the same array from every reply and every store of the real server."""

import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
from harness import ROOT, program, replay_flags, serve
from server.calls import CHAT, COMPLETIONS, stream
from waybill import LocalStore, RoutingShape, TraceError, trace_from_reply

SUMS = RoutingShape(num_layers=4, moe_layers=(1, 2, 3), num_experts=8, top_k=3)
QUESTION = "What is 27 + 45?"
GREEDY_CHAT = {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0}
IN_REPLIES = "--enable-return-routed-experts"


@pytest.fixture(scope="module")
def answer():
    """From `waybill generate`, which goes through no store and no encoding."""
    command = [program(), "generate", QUESTION, "--temperature=0", "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.parametrize(
    "reply",
    [
        {"meta_info": {"routed_experts": "AAAAAAAAAAADAAAAAQAAAAAAAAAAAAAAAAAAAAIAAAA="}},
        {"choices": [{"index": 0, "routed_experts": {"data": "AAADAQAAAAI=", "shape": [2, 2, 2]}}]},
        {"routed_experts": "AwAAAAAAAAABAAAAAAAAAAAAAAAAAAAAAgAAAAAAAAA="},
    ],
    ids=["sglang", "prime-rl", "fastdeploy"],
)
def test_other_servers_replies(reply):
    assert trace_from_reply(reply, RoutingShape(2, [1], 4, 2)).tolist() == [[[3, 1]], [[0, 2]]]
    for wrong in RoutingShape(2, [1], 3, 2), RoutingShape(3, [0, 1, 2], 4, 2):
        with pytest.raises(TraceError):
            trace_from_reply(reply, wrong)
    with pytest.raises(TraceError, match="no trace for choice 1"):
        trace_from_reply(reply, RoutingShape(2, [1], 4, 2), choice=1)


@pytest.mark.parametrize("form", ["sglang", "vllm", "prime-rl"])
def test_every_route_in_every_form(form, answer, tmp_path):
    expected, prompt = answer["routed_experts"], answer["prompt_token_ids"]
    asking = {"return_routed_experts": True}
    greedy = {"sampling_params": {"temperature": 0, "n": 2, "max_tokens": 50}}
    with serve(IN_REPLIES, "--routed-experts-format", form, *replay_flags(tmp_path)) as server:
        replies = [
            server.post(CHAT, **GREEDY_CHAT, **asking),
            server.post("/inference/v1/generate", token_ids=prompt, **greedy),
            server.post(
                "/generate", input_ids=prompt, sampling_params={"temperature": 0}, **asking
            ),
            stream(server, CHAT, **GREEDY_CHAT, **asking)[-1],
        ]
        for reply in replies:
            assert trace_from_reply(reply, SUMS).tolist() == expected

        group = server.post(COMPLETIONS, prompt=prompt, user="g", n=3, temperature=5, **asking)
        for choice, key in enumerate(["g", "g@1", "g@2"]):
            assert np.array_equal(
                trace_from_reply(group, SUMS, choice), LocalStore(tmp_path).read(key)
            )

        several = server.post(
            "/generate",
            input_ids=[prompt[:3], prompt],
            sampling_params={"temperature": 0},
            **asking,
        )
        assert trace_from_reply(several, SUMS, 1).tolist() == expected

        for start in 5, len(prompt):
            rest = {"max_tokens": 1, "routed_experts_start_len": start}
            trace = trace_from_reply(server.post(CHAT, **GREEDY_CHAT, **rest, **asking), SUMS)
            assert trace.shape[1:] == (3, 3)
            assert trace.tolist() == expected[start : len(prompt)]


def test_the_response_store_through_the_openai_client(answer, tmp_path):
    pytest.importorskip("openai")
    with serve(*replay_flags(tmp_path, routing_store_type="response")) as server:
        reply = server.openai.chat.completions.create(model="default", n=2, **GREEDY_CHAT)
    for choice in 0, 1:
        assert trace_from_reply(reply, SUMS, choice).tolist() == answer["routed_experts"]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traces")
    with serve(*replay_flags(folder, pad_to_max_len=True)) as server:
        server.post(CHAT, user="sum", **GREEDY_CHAT)
    return folder


def test_a_trace_is_checked_against_its_tokens(stored, answer):
    tokens = answer["prompt_token_ids"] + answer["token_ids"]
    assert LocalStore(stored).read("sum", tokens).tolist() == answer["routed_experts"]
    with pytest.raises(TraceError, match="not of these tokens"):
        LocalStore(stored).read("sum", tokens[::-1])


@pytest.mark.parametrize(("key", "message"), [("other", "no trace"), ("../sum", "is no key")])
def test_a_wrong_key(stored, key, message):
    with pytest.raises(TraceError, match=message):
        LocalStore(stored).read(key)


class PrintsWhenUnpickled:
    def __reduce__(self):
        return print, ("unpickled",)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("sum/layer_1.pdtensor", lambda data: data[:-9], "cut short"),
        ("sum/layer_1.pdtensor", lambda data: data[:-9] + data[-5:], "bytes are not"),
        ("sum/layer_1.pdtensor", lambda data: b"", "empty"),
        ("sum/layer_1.pdtensor", lambda data: pickle.dumps(PrintsWhenUnpickled()), "did not write"),
        (".meta/sum.json", lambda data: data[:20], "damaged"),
        (".meta/sum.json", lambda data: data.replace(b'version":1', b'version":2'), "update"),
        (".meta/sum.json", lambda data: data.replace(b'version":1', b'version":"1"'), "damaged"),
        (".meta/sum.json", lambda data: data.replace(b'"top_k"', b'"k"'), "top_k is no int"),
        (".meta/sum.json", lambda data: data.replace(b'"rows":', b'"rows":1'), "not distinct"),
    ],
)
def test_damage_is_an_error_and_nothing_is_run(stored, tmp_path, capsys, file, damage, message):
    copy = shutil.copytree(stored, tmp_path / "copy")
    (copy / file).write_bytes(damage((copy / file).read_bytes()))
    with pytest.raises(TraceError, match=message):
        LocalStore(copy).read("sum")
    assert capsys.readouterr().out == ""


def test_importing_needs_only_numpy():
    code = (
        "import sys, waybill; assert not {'httpx', 'torch', 'redis', 'p2pstore'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT / "python", check=True)


def test_a_trace_that_is_replaced_while_it_is_read_is_read_again(stored, tmp_path):
    copy = shutil.copytree(stored, tmp_path / "copy")

    class Interrupted(LocalStore):
        def record(self, key):
            record = super().record(key)
            if record["rows"] > 2:
                with serve(*replay_flags(copy)) as server:
                    server.post(COMPLETIONS, user=key, prompt=[3, 4], max_tokens=1)
            return record

    assert Interrupted(copy).read("sum").shape == (2, 3, 3)
