"""Against a small hub on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants

import jaxllm
from jaxllm.checkpoints.opening import open_source
from tests.support.adapters import random_factors, write_peft
from tests.support.checkpoints import edit_json, write_llama, write_plamo, write_tied
from tests.support.compressed_tensors import config_of, write_compressed
from tests.support.models import load, refused

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        folder = self.server.folder.with_name("adapter") if "owner/adapter" in path else self.server.folder
        files = {str(file.relative_to(folder)): file for file in folder.rglob("*") if file.is_file()}
        status, headers = 200, {"X-Repo-Commit": COMMIT}
        if "/unknown" in path:
            status, headers, body = 404, {"X-Error-Code": "RepoNotFound"}, b""
        elif "/forbidden" in path:
            status, body = 403, b""
        elif "/tree/" in path:
            tree = [{"type": "file", "path": n, "size": f.stat().st_size, "oid": COMMIT} for n, f in files.items()]
            body = json.dumps(tree).encode()
        elif path.startswith("/api/"):
            body = json.dumps({"id": "x/y", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}).encode()
        elif "/gated/" in path:
            status, headers, body = 401, {"X-Error-Code": "GatedRepo"}, b""
        else:
            body = files[name := path.split("/", 5)[5]].read_bytes()
            if self.command == "GET" and "Range" not in self.headers:
                self.server.fetched.add(name)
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


def test_an_adapter_brings_its_base_and_of_the_folders_only_the_templates(hub, tmp_path):
    for name in ("additional_chat_templates/tool_use.jinja", "onnx/config.json"):
        (hub.folder / name).parent.mkdir()
        (hub.folder / name).write_text("{}")
    write_peft(tmp_path / "adapter", "owner/model", random_factors("model.layers.layers.0.mixer.o_proj", 32, 128))
    merged = jaxllm.export("owner/adapter", tmp_path / "merged")
    assert (merged / "additional_chat_templates/tool_use.jinja").exists() and "onnx/config.json" not in hub.fetched
    go_offline(hub)
    jaxllm.export("owner/adapter", merged, overwrite=True)
    assert open_source("owner/adapter").fingerprint == open_source("owner/adapter", base="owner/model").fingerprint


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
    with refused(r"refused access to owner/forbidden \(403\)"):
        load("owner/forbidden")
    go_offline(hub)
    with refused("cannot be reached. It is not in the cache"):
        load("owner/model")


@pytest.mark.parametrize("by_setting", [True, False])
def test_offline_it_needs_only_the_files_that_it_reads(hub, tmp_path, monkeypatch, by_setting):
    for name in ("README.md", "LICENSE", "tokenization_plamo.py", "generation_config.json"):
        (hub.folder / name).write_text("{}")
    open_source("owner/model").open_weights()
    (cached,) = (tmp_path / "cache").rglob(f"snapshots/{COMMIT}")
    for name in ("README.md", "LICENSE", "tokenization_plamo.py"):
        (cached / name).unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True) if by_setting else go_offline(hub)
    assert (jaxllm.export("owner/model", tmp_path / "exported") / "tokenizer.jsonl").exists()
    (cached / "generation_config.json").unlink()
    with refused("cannot be reached.*generation_config.json"):
        load("owner/model")


def test_space_for_the_download_and_the_conversion_is_checked_first(hub, tmp_path, monkeypatch):
    size = sum(path.stat().st_size for path in hub.folder.glob("model-*"))
    for share, use in ((0.5, load), (1.5, lambda name: jaxllm.convert(name, tmp_path / "orbax"))):
        with monkeypatch.context() as patch, refused("Not enough disk space.*HF_HUB_CACHE"):
            usage = shutil.disk_usage(tmp_path)._replace(free=int(share * size))
            patch.setattr(shutil, "disk_usage", lambda _, usage=usage: usage)
            use("owner/model")
    assert not [name for name in hub.fetched if name.endswith(".safetensors")]


def test_weights_are_fetched_early_only_if_they_hold_a_head_that_the_config_ties(hub, tmp_path):
    hub.folder = write_llama(tmp_path / "tied", tie_word_embeddings=True)
    assert open_source("owner/tied").description.spec.head_rows is None
    assert "model.safetensors" not in hub.fetched
    hub.folder, *_ = write_tied(write_llama, tmp_path / "merged", "differs")
    assert open_source("owner/merged").description.spec.head_rows == 96


def test_the_index_says_which_matrices_are_quantized_before_any_is_downloaded(hub, tmp_path):
    down = "model.layers.layers.0.mlp.down_proj"
    hub.folder, twin = write_compressed(tmp_path, write_plamo(tmp_path / "plain"), "W4A16", [down], shards=2)
    edit_json(hub.folder / "config.json", quantization_config=config_of("W4A16"))
    source = open_source("owner/model")
    assert (0, "mlp.down") not in source.forms and (1, "mlp.down") in source.forms
    assert not any(name.endswith(".safetensors") for name in hub.fetched)
    assert source.fingerprint == open_source(twin).fingerprint
