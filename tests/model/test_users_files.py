"""A checkpoint as people and their tools really keep it gives the clean one's bits, or an error
that names the cause."""

import json
import os
import shutil
import struct
import subprocess

import pytest
from harness import EMBEDDED_MODEL, program, serve

QUESTION = "What is 23 + 45?"
SMALL = ("--device=cpu", "--threads=1", "--max-total-tokens=256")
WEIGHTS = "model.safetensors"
EXPERT = "model.layers.2.mlp.experts.5.up_proj.weight"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


def waybill(*args, **options):
    return subprocess.run([program(), *args], capture_output=True, **options)


def answer(folder, *flags, **options):
    result = waybill(
        "generate", "--seed=1", "--json", *SMALL, *flags, "--", folder, QUESTION, **options
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def refusal(folder, *flags):
    result = waybill("generate", folder, QUESTION, *SMALL, *flags)
    assert (result.returncode in (1, 2), result.stdout) == (True, b"")
    return result.stderr.decode().splitlines()[-1]


@pytest.fixture(scope="module")
def clean():
    return answer(EMBEDDED_MODEL)


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(EMBEDDED_MODEL, tmp_path / "model")


def edit_json(path, edit):
    path.write_text(json.dumps(edit(json.loads(path.read_text()))))


def read_tensors(path):
    """Each one's header entry and bytes."""
    raw = path.read_bytes()
    end = 8 + struct.unpack_from("<Q", raw)[0]
    header, data = json.loads(raw[8:end]), raw[end:]
    header.pop("__metadata__", None)
    return {name: (entry, data[slice(*entry["data_offsets"])]) for name, entry in header.items()}


def write_tensors(path, tensors):
    """With a header of odd length, so that no tensor is aligned."""
    header, data = {}, b""
    for name, (entry, raw) in tensors.items():
        header[name] = entry | {"data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    text = json.dumps(header).encode()
    text += b" " * (1 - len(text) % 2)
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def shard(model):
    tensors = list(read_tensors(model / WEIGHTS).items())
    (model / WEIGHTS).unlink()
    shards = {f"part {i}.safetensors": dict(tensors[i::2]) for i in (0, 1)}
    for file, part in shards.items():
        write_tensors(model / file, part)
    places = {name: file for file, part in shards.items() for name in part}
    (model / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": places}))
    return [model / file for file in shards]


def test_a_snapshot_of_links_to_blobs(model, clean, tmp_path):
    shard(model)
    (tmp_path / "blobs").mkdir()
    blobs = {}
    for number, file in enumerate(sorted(model.iterdir())):
        blobs[file.name] = file.rename(tmp_path / "blobs" / f"{number:040x}")
        file.symlink_to(f"../blobs/{number:040x}")
    assert answer(model) == clean
    del blobs["README.md"]
    for name, blob in blobs.items():
        hidden = blob.rename(tmp_path / "hidden")
        assert f"{name} is a link to ../blobs/{blob.name}" in refusal(model)
        hidden.rename(blob)


@pytest.mark.parametrize("name", ["preprocessor_config.json", "processor_config.json"])
def test_a_dangling_link_does_not_leave_images_their_default_size(name, tmp_path):
    config = {"model_type": "ernie4_5_vl_moe", "vision_config": {"depth": 2}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert waybill("inspect", tmp_path).returncode == 0
    (tmp_path / name).symlink_to("lost")
    assert f"{name} is a link to lost".encode() in waybill("inspect", tmp_path).stderr


def test_quantize_leaves_no_template_behind(model, tmp_path):
    template = "additional_chat_templates/tool_use.jinja"
    (model / template).parent.mkdir()
    (model / template).symlink_to(tmp_path / "blob")
    command = ("quantize", model, tmp_path / "out", "-q", "wint8")
    assert b"tool_use.jinja is a link to" in waybill(*command).stderr
    assert not (tmp_path / "out").exists()
    (tmp_path / "blob").write_text("{{ tools }}")
    assert waybill(*command).returncode == 0
    assert (tmp_path / "out" / template).read_text() == "{{ tools }}"


def test_absent_weights_are_named_and_strays_ignored(model, clean):
    first, second = shard(model)
    (model / "consolidated.safetensors").write_bytes(b"junk")
    assert answer(model) == clean
    for file in (first, second):
        write_tensors(file, {n: t for n, t in read_tensors(file).items() if n != EXPERT})
    assert EXPERT in refusal(model)
    second.unlink()
    assert second.name in refusal(model)


def test_a_broken_download_is_named_with_its_remedy(model):
    first, _ = shard(model)
    for file in [first, *model.glob("*.json"), *model.glob("*.jinja")]:
        whole = file.read_bytes()
        breaks = [(LFS_POINTER, "git lfs pull"), (b"", "download")]
        if file.suffix != ".jinja":
            breaks += [(whole[:-1] if file == first else whole.rstrip()[:-1], "download")]
        for broken, remedy in breaks:
            file.write_bytes(broken)
            message = refusal(model)
            assert file.name in message
            assert remedy in message
        file.write_bytes(whole)


def test_other_writers_bytes(model, clean):
    """A byte-order mark, CRLF, sorted keys, escapes, 128.0 for 128, and Python's Infinity."""
    shard(model)
    unread = {"remark": 'a "NaN" \\', "limits": [float("-inf"), float("inf"), float("nan")]}
    for file in model.glob("*.json"):
        content = json.loads(file.read_text(), parse_int=float) | unread
        text = json.dumps(content, sort_keys=True, indent="\t")
        file.write_text(text, "utf-8-sig", newline="\r\n")
    template = "{{ bos_token }}User: {{ messages[0].content }}\nAssistant: \n"
    (model / "chat_template.jinja").write_text(template, "utf-8-sig", newline="\r\n")
    assert answer(model) == clean


def test_what_cannot_be_read_says_why(model):
    config = model / "config.json"
    text = config.read_text()
    config.write_text(text, "utf-16")
    assert "config.json is in UTF-16" in refusal(model)
    config.write_text(text.replace("384\n", "384,\n"))
    assert f"at line {len(text.splitlines())}," in refusal(model)
    config.write_text(text.replace("1e-05", "NaN"))
    assert 'rms_norm_eps is "NaN"' in refusal(model)


def test_the_base_of_rope_counts_in_either_layout(model, clean):
    def answer_with(**keys):
        shutil.copy(EMBEDDED_MODEL / "config.json", model)
        edit_json(model / "config.json", lambda config: config | keys)
        return answer(model)

    nested = answer_with(rope_parameters={"rope_type": "default", "rope_theta": 300})
    assert nested == answer_with(rope_parameters=None, rope_theta=300)
    assert nested != clean
    edit_json(model / "config.json", lambda c: c | {"rope_scaling": {"type": "longrope"}})
    assert "longrope" in refusal(model)


@pytest.mark.parametrize(
    ("flag", "text"),
    [
        ("--speculative-config", '{"method": "mtp", "num_speculative_tokens": 2.0}'),
        ("--quantization", '{"quantization": "bf16"}'),
        ("--graph-optimization-config", '{"use_cudagraph": false}'),
    ],
)
def test_a_flag_of_json(flag, text, clean):
    assert answer(EMBEDDED_MODEL, flag, f"\ufeff{text}\r\n") == clean
    message = refusal(EMBEDDED_MODEL, flag, text.replace("}", ",}"))
    assert flag in message
    assert f"column {len(text) + 1}" in message


def test_a_fault_in_the_replay_config_is_placed_but_not_quoted():
    text = '{"redis_url": "redis://:secret@host'
    message = waybill("serve", "--routing-replay-config", text).stderr
    assert b"missing closing quote" in message
    assert b"secret" not in message


@pytest.mark.parametrize(
    "name",
    ["a b, 'c' \"d\" #1 100%", "模型 é", "[[aa]]", "{}", "-x", "a\nb\\", os.fsdecode(b"caf\xe9")],
)
def test_odd_folder_names(name, clean, tmp_path):
    folder = shutil.copytree(EMBEDDED_MODEL, tmp_path / name)
    assert answer(name, cwd=tmp_path) == clean
    written = waybill("quantize", "-q", "wint8", "--", name, f"{name}/{name}/", cwd=tmp_path)
    assert written.returncode == 0, written.stderr
    assert waybill("inspect", folder / name).returncode == 0

    with serve(folder, *SMALL, "--enable-return-routed-experts") as server:
        for route in ("/v1/models", "/server_info", "/model_info", "/metrics"):
            response = server.http.get(route)
            assert response.status_code == 200, route
            response.content.decode()
        body = {"messages": [{"role": "user", "content": QUESTION}], "seed": 1}
        reply = server.post(
            "/v1/chat/completions",
            model=server.http.get("/v1/models").json()["data"][0]["id"],
            **body,
        )
    assert reply["choices"][0]["message"]["content"] == clean["text"]
