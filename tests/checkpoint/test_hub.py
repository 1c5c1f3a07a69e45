"""Downloads from a small hub on loopback that serves the embedded model, in two shards."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from harness.locations import EMBEDDED_MODEL, program

NAME = "owner/sums"
COMMIT = "1" * 40
TOKEN = "hf_notarealtoken"
INDEX = "model.safetensors.index.json"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
SMALL = [path.name for path in EMBEDDED_MODEL.iterdir() if path.suffix in (".json", ".jinja")]
UNNEEDED = ["README.md", "pytorch_model.bin", "consolidated.safetensors", "onnx/config.json"]


@pytest.fixture(scope="module")
def model_files():
    import safetensors.torch

    tensors = safetensors.torch.load_file(EMBEDDED_MODEL / "model.safetensors")
    places = {name: SHARDS[index % 2] for index, name in enumerate(tensors)}
    return {
        **{name: (EMBEDDED_MODEL / name).read_bytes() for name in SMALL},
        **{name: name.encode() for name in UNNEEDED},
        **{
            shard: safetensors.torch.save({k: v for k, v in tensors.items() if places[k] == shard})
            for shard in SHARDS
        },
        INDEX: json.dumps({"weight_map": places}).encode(),
    }


class Hub:
    """Like the real one, it redirects weights to storage at another origin."""

    def __init__(self, files, home):
        self.files = dict(files)
        self.home = home
        self.folder = home / "hub" / "models--owner--sums"
        self.url = self.storage_url = ""
        self.commit = COMMIT
        self.revision = "main"
        self.requests = []  # (method, path, headers)
        self.down = False
        self.gated = False
        self.honours_ranges = True
        self.etag_prefix = ""
        self.sent = lambda body, start: body[start:]  # What storage sends before it hangs up.

    def etag(self, name):
        return self.etag_prefix + hashlib.sha256(self.files[name]).hexdigest()

    def answer(self, path, headers):
        name = path.split("/", 5)[-1]
        if path.startswith("/storage/"):
            body = self.files[path.removeprefix("/storage/")]
            start = int(headers.get("Range", "bytes=0-")[6:-1]) if self.honours_ranges else 0
            sent = self.sent(body, start)
            return (
                206 if start else 200,
                {"Content-Length": max(len(sent), len(body) - start)},
                sent,
            )
        if unquote(path) == f"/api/models/{NAME}/revision/{self.revision}":
            siblings = [{"rfilename": name} for name in self.files]
            return 200, {}, json.dumps({"sha": self.commit, "siblings": siblings}).encode()
        if not path.startswith(f"/{NAME}/resolve/") or name not in self.files:
            return 404, {}, b"absent"
        if self.gated and headers.get("Authorization") != f"Bearer {TOKEN}":
            return 401, {}, b"gated"
        reply = {"X-Repo-Commit": self.commit}
        if not name.endswith(".safetensors"):
            return 200, {**reply, "ETag": f'W/"{self.etag(name)}"'}, self.files[name]
        reply["X-Linked-Etag"], reply["X-Linked-Size"] = (
            f'"{self.etag(name)}"',
            len(self.files[name]),
        )
        return 302, {**reply, "Location": f"{self.storage_url}/storage/{name}"}, b"moved"

    def run(self, *command, **variables):
        env = {"HF_HOME": str(self.home), "HF_ENDPOINT": self.url, "PATH": os.environ["PATH"]}
        return subprocess.run(command, env=env | variables, capture_output=True, text=True)

    def generate(self, *flags, model=NAME, **variables):
        greedy = ["--temperature=0", "--max-tokens=16", "--device=cpu", "--threads=1"]
        return self.run(program(), "generate", model, "Add 1 and 2.", *greedy, *flags, **variables)

    def snapshot(self):
        folder = self.folder / "snapshots" / self.commit
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    def ranges(self, name):
        """Those that storage was asked for."""
        return [h["Range"] for *call, h in self.requests if call == ["GET", f"/storage/{name}"]]


@contextmanager
def listening(hub):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            hub.requests.append((self.command, self.path, self.headers))
            if hub.down:
                return
            status, headers, body = hub.answer(self.path, self.headers)
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture
def hub(model_files, tmp_path):
    hub = Hub(model_files, tmp_path / "home")
    with listening(hub) as hub.url, listening(hub) as hub.storage_url:
        yield hub


def assert_answers(result):
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("Adding 1 and 2 gives")


def assert_refused(result, *words):
    assert result.returncode == 1
    for word in words:
        assert word in result.stderr.splitlines()[-1]


def assert_whole(hub):
    assert hub.snapshot() == {name: hub.files[name] for name in [*SMALL, INDEX, *SHARDS]}
    assert not list(hub.folder.rglob("*.incomplete"))


def test_a_paddle_checkpoint_brings_its_tokenizer_and_its_draft_folder(hub):
    draft = {f"mtp/{name}": hub.files[name] for name in ("config.json", INDEX, *SHARDS)}
    wanted = draft | {"tokenizer.model": b"pieces", "added_tokens.json": b"{}"}
    wanted |= {"additional_chat_templates/tool_use.jinja": b"{{ tools }}"}
    hub.files |= wanted | {"mtp/../stray.json": b"{}"}
    del hub.files["tokenizer.json"]
    assert_refused(hub.generate(), "tokenizer.model is not a SentencePiece model")
    snapshot = hub.folder / "snapshots" / hub.commit
    assert {name: (snapshot / name).read_bytes() for name in wanted} == wanted
    assert not (snapshot / "stray.json").exists()


def test_only_needed_files_are_downloaded_and_only_once(hub):
    result = hub.generate()
    assert_answers(result)
    assert f"Downloading {SHARDS[0]}" in result.stderr
    assert_whole(hub)
    hub.requests.clear()
    assert_answers(hub.generate())
    assert [path for _, path, _ in hub.requests] == [f"/api/models/{NAME}/revision/main"]


def test_dummy_weights_need_no_shards(hub):
    assert hub.generate("--load-format=dummy").returncode == 0
    assert sorted(hub.snapshot()) == sorted(SMALL)
    assert_refused(hub.generate(HF_HUB_OFFLINE="1"), "HF_HUB_OFFLINE")


def test_weights_that_could_not_be_loaded_are_refused_before_they_are_downloaded(hub):
    del hub.files[INDEX]
    assert_refused(hub.generate(), NAME, INDEX)
    assert sorted(hub.snapshot()) == sorted(SMALL)

    hub.files["model.safetensors"] = (EMBEDDED_MODEL / "model.safetensors").read_bytes()
    assert_answers(hub.generate())
    assert sorted(hub.snapshot()) == sorted([*SMALL, "model.safetensors"])
    assert_answers(hub.generate(HF_HUB_OFFLINE="1"))


def test_a_single_file_beats_an_index_that_was_left_behind(hub):
    for shard in SHARDS:
        del hub.files[shard]
    hub.files["model.safetensors"] = (EMBEDDED_MODEL / "model.safetensors").read_bytes()
    assert_answers(hub.generate())
    assert_answers(hub.generate(HF_HUB_OFFLINE="1"))


def test_huggingface_hub_reads_our_cache(hub):
    assert_answers(hub.generate())
    script = f"""from huggingface_hub import scan_cache_dir, snapshot_download
assert not scan_cache_dir().warnings
print(snapshot_download({NAME!r}))"""
    result = hub.run(sys.executable, "-c", script, HF_HUB_OFFLINE="1")
    assert result.stdout.strip() == str(hub.folder / "snapshots" / COMMIT), result.stderr


def test_we_read_the_cache_of_huggingface_hub(hub):
    hub.storage_url = hub.storage_url.replace("127.0.0.1", "localhost")  # It compares only hosts.
    script = f"""from huggingface_hub import hf_hub_download
for name in {[*SMALL, INDEX, *SHARDS]}: hf_hub_download({NAME!r}, name)"""
    hub.run(sys.executable, "-c", script).check_returncode()
    hub.requests.clear()
    assert_answers(hub.generate(HF_HUB_OFFLINE="1"))
    assert not hub.requests

    hub.commit = "2" * 40  # The same files, so the blobs serve again.
    assert_answers(hub.generate())
    assert_whole(hub)
    assert not hub.ranges(SHARDS[0])
    assert (hub.folder / "refs" / "main").read_text() == hub.commit


def test_a_dropped_connection_resumes_at_once(hub):
    hub.sent = lambda body, start: body[start:] if start else body[:1000]
    assert_answers(hub.generate())
    assert hub.ranges(SHARDS[0]) == [None, "bytes=1000-"]
    assert_whole(hub)


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_the_next_run_resumes_a_download_that_was_a_byte_short(hub, honours_ranges):
    hub.sent = lambda body, start: body[start:-1]
    assert_refused(hub.generate(), SHARDS[0], "run again")
    assert SHARDS[0] not in hub.snapshot()
    assert_refused(hub.generate(HF_HUB_OFFLINE="1"), "HF_HUB_OFFLINE")

    hub.requests.clear()
    hub.sent, hub.honours_ranges = lambda body, start: body[start:], honours_ranges
    assert_answers(hub.generate())
    assert hub.ranges(SHARDS[0]) == [f"bytes={len(hub.files[SHARDS[0]]) - 1}-"]
    assert_whole(hub)


def test_a_file_longer_than_announced_is_refused(hub):
    hub.sent = lambda body, start: body + b"more"
    assert_refused(hub.generate(), SHARDS[0])
    assert SHARDS[0] not in hub.snapshot()


def test_processes_share_one_download(hub):
    with ThreadPoolExecutor() as pool:
        for result in pool.map(lambda _: hub.generate(), range(3)):
            assert_answers(result)
    assert hub.ranges(SHARDS[0]) == [None]
    assert_whole(hub)


def test_the_cache_serves_when_the_hub_is_down(hub):
    hub.down = True
    assert_refused(hub.generate(), hub.url, "cannot be reached")
    hub.down = False
    assert_answers(hub.generate())
    hub.down = True
    result = hub.generate()
    assert_answers(result)
    assert "using the cached" in result.stderr


def test_a_lost_blob_is_downloaded_again(hub):
    assert_answers(hub.generate())
    (hub.folder / "blobs" / hub.etag(SHARDS[1])).unlink()
    assert_answers(hub.generate())
    assert_whole(hub)


def test_a_revision_and_a_cache_can_be_chosen(hub, tmp_path):
    hub.revision, hub.folder = "refs/pr/1", tmp_path / "other" / hub.folder.name
    assert_refused(hub.generate(), NAME, "revision main", "404")
    assert_answers(hub.generate("--revision=refs/pr/1", HF_HUB_CACHE=str(hub.folder.parent)))
    assert (hub.folder / "refs/refs/pr/1").read_text() == COMMIT
    assert_refused(hub.generate("--revision=../main"), "--revision")


@pytest.mark.parametrize("source", ["variable", "file"])
def test_the_token_goes_to_the_hub_alone(hub, source):
    hub.gated = True
    assert_refused(hub.generate(), "HF_TOKEN")
    hub.requests.clear()
    hub.home.mkdir(exist_ok=True)
    (hub.home / "token").write_text(f"{TOKEN}\n" if source == "file" else "stale")
    result = hub.generate("--log-level=debug", HF_TOKEN=TOKEN if source == "variable" else "")
    assert_answers(result)
    assert TOKEN not in result.stderr
    for _, path, headers in hub.requests:
        assert (TOKEN in str(headers)) != path.startswith("/storage/"), path


@pytest.mark.parametrize("field", ["commit", "etag", "shard"])
def test_names_from_the_server_stay_inside_the_cache(hub, field, tmp_path):
    stray = "../../../stray"
    if field == "commit":
        hub.commit = stray
    elif field == "etag":
        hub.etag_prefix = stray
    else:
        hub.files[INDEX] = json.dumps({"weight_map": {"w": stray}}).encode()
        hub.files[stray] = b"stray"
    assert_refused(hub.generate(), {"commit": "commit", "etag": "ETag", "shard": stray}[field])
    assert not list(tmp_path.rglob("*stray*"))


@pytest.mark.parametrize("path", ["./absent", "/absent/model", "a/b/c", "~/model", ""])
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, path):
    assert_refused(hub.generate(model=path), f'"{path}"', "folder")
    assert not hub.requests


def test_a_file_is_not_a_model(hub):
    assert_refused(hub.generate(model=str(EMBEDDED_MODEL / "config.json")), "is a file")
