"""Against a small hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants

import jaxllm
from tests.support.checkpoints import edit_json, write_plamo
from tests.support.models import load, refused

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = urlsplit(self.path).path, {file.name: file for file in self.server.folder.iterdir()}
        status, headers = 200, {"X-Repo-Commit": COMMIT}
        if "/unknown" in path:
            status, headers, body = 404, {"X-Error-Code": "RepoNotFound"}, b""
        elif "/tree/" in path:
            tree = [{"type": "file", "path": n, "size": f.stat().st_size, "oid": COMMIT} for n, f in files.items()]
            body = json.dumps(tree).encode()
        elif path.startswith("/api/"):
            body = json.dumps({"id": "x/y", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}).encode()
        elif "/gated/" in path:
            status, headers, body = 401, {"X-Error-Code": "GatedRepo"}, b""
        else:
            self.server.fetched.add(name := path.rsplit("/", 1)[1])
            body = files[name].read_bytes()
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest()}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.fetched = write_plamo(tmp_path / "repo", shards=2, tokenizer=True), set()
        (server.folder / "consolidated.safetensors").write_text("a second copy of the weights")
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def go_offline(hub):
    hub.shutdown()
    hub.server_close()


def test_it_fetches_only_the_indexed_shards_and_then_works_offline(hub, tmp_path):
    jaxllm.convert("owner/model", tmp_path / "orbax")
    assert {name[:11] for name in hub.fetched if name.endswith(".safetensors")} == {"model-00001", "model-00002"}
    go_offline(hub)
    assert load("owner/model").tokenizer.encode("a")


def test_a_first_conversion_prints_two_lines_and_a_cached_one_prints_one(hub, run, tmp_path):
    first, again = (run("convert", "owner/model", tmp_path / name)[2].splitlines() for name in "ab")
    assert first == ["Downloading the weights of owner/model.", *again]
    assert [line[:16] for line in again] == ["Converting: 100%"]


def test_a_shard_that_is_missing_from_the_cache_is_fetched(hub, tmp_path):
    jaxllm.convert("owner/model", tmp_path / "a")
    (shard,) = (tmp_path / "cache").rglob("model-00002*")
    shard.unlink()
    jaxllm.convert("owner/model", tmp_path / "b")
    assert shard.exists()


def test_no_weights_are_fetched_for_a_tokenizer_or_a_refusal(hub):
    jaxllm.load_tokenizer("owner/model")
    with refused("cannot work"):
        load("owner/model", mesh="tp=3")
    edit_json(hub.folder / "config.json", model_type="other")
    with refused("model_type"):
        load("owner/other")
    assert not [name for name in hub.fetched if name.endswith(".safetensors")]


def test_gated_unknown_and_unreachable(hub):
    with refused("owner/gated is gated.*hf auth login"):
        load("owner/gated")
    with refused("owner/unknown is not a folder here, and the hub did not find it"):
        load("owner/unknown")
    go_offline(hub)
    with refused("cannot be reached"):
        load("owner/model")
