"""Downloads, from a stand-in for the hub on loopback."""

import hashlib
import importlib.util
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from pharia_host.config.settings import Settings
from pharia_host.errors import Unavailable
from pharia_host.inference.checkpoints import BadModel, fetch_tokenizer, fetch_weights, open_files
from pharia_host.inference.gguf import open_source
from pharia_host.inference.loading import purpose
from pharia_host.inference.service import Inference

COMMIT = "c0ffee" + "0" * 34
SHARDS = {"a": "model-1.safetensors", "b": "model-2.safetensors"}
NEEDED = {
    "config.json": json.dumps({"architectures": ["LlamaForCausalLM"]}),
    "tokenizer.json": "{ }",
    "chat_template.jinja": "{{ messages }}",
    "model.safetensors.index.json": json.dumps({"weight_map": SHARDS}),
    "model-1.safetensors": "first",
    "model-2.safetensors": "second",
}
UNNEEDED = ["pytorch_model.bin", "consolidated.safetensors", "onnx/model.onnx", "modeling.py"]
FILES = NEEDED | {name: name for name in UNNEEDED}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append((self.command, path))
        name = path.partition("/resolve/")[2].partition("/")[2]
        if "acme/model" not in path:
            self.reply(404, "", {"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in path:
            entries = [
                {"type": "file", "path": name, "size": len(text), "oid": digest(text)}
                for name, text in self.server.files.items()
            ]
            self.reply(200, json.dumps(entries))
        elif path.startswith("/api/"):
            self.reply(200, json.dumps({"id": "acme/model", "sha": COMMIT}))
        elif name in self.server.withheld:
            self.reply(403, "", {"X-Error-Code": "GatedRepo"})
        else:
            text = self.server.files[name]
            self.reply(200, text, {"X-Repo-Commit": COMMIT, "ETag": digest(text)})

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for header in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


def digest(text):
    return hashlib.sha1(text.encode()).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, server.withheld, server.files = [], set(), dict(FILES)
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def fetch(source="acme/model"):
    files = open_files(source)
    assert purpose(files) == "chat"
    fetch_tokenizer(files)
    fetch_weights(files)
    return {path.name: path.read_text() for path in files.folder.rglob("*") if path.is_file()}


def test_only_the_needed_files_are_downloaded_and_the_weights_are_announced(hub, caplog):
    with caplog.at_level("INFO"):
        assert fetch() == NEEDED
    assert "Downloading model-2.safetensors of acme/model" in caplog.text


def test_a_cached_model_asks_the_hub_nothing(hub):
    fetch()
    hub.requests.clear()
    assert fetch() == NEEDED
    assert hub.requests == []


def test_a_download_that_broke_off_goes_on_with_the_missing_files(hub):
    hub.withheld.add("model-2.safetensors")
    with pytest.raises(BadModel, match=r"is gated\. .*HF_TOKEN"):
        fetch()
    hub.withheld.clear()
    hub.requests.clear()
    assert fetch() == NEEDED
    assert {path.rpartition("/")[2] for _, path in hub.requests} == {"model-2.safetensors"}


def test_a_cache_that_another_program_filled_serves_offline(hub, tmp_path, monkeypatch):
    repository = tmp_path / "models--acme--model"
    files = {"refs/main": COMMIT} | {f"snapshots/{COMMIT}/{n}": text for n, text in NEEDED.items()}
    for name, text in files.items():
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        (repository / name).write_text(text)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch() == NEEDED


def test_offline_a_model_that_is_not_cached_says_so(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(BadModel, match="not in the cache and could not be downloaded"):
        fetch()


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("acme/typo", "neither a folder nor a model on the Hugging Face hub"),
        ("./models/mine", "There is no folder './models/mine'"),
    ],
    ids=["unknown id", "no folder"],
)
def test_a_source_that_leads_nowhere_is_explained(hub, source, reason):
    with pytest.raises(BadModel, match=reason):
        fetch(source)


def downloaded(hub):
    gets = (path for method, path in hub.requests if method == "GET" and "/resolve/" in path)
    return {path.partition("/resolve/")[2].partition("/")[2] for path in gets}


SPLIT = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
GGUFS = ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m.f16.gguf", "m-BF16.gguf", "mmproj-F16.gguf"]
GGUFS += ["mtp-Q4_K_M.gguf", "dflash-m-Q8_0.gguf", "eagle3-m.f16.gguf", "m-dspark-Q4_K_M.gguf"]


@pytest.fixture
def gguf_hub(hub, monkeypatch):
    hub.files = {name: name for name in [*GGUFS, *SPLIT, "README.md"]}
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n, *a: n == "llama_cpp" or find(n, *a))
    return hub


@pytest.mark.parametrize(
    ("quant", "wanted"),
    [
        ("Q4_K_M", ["m-Q4_K_M.gguf"]),
        ("ud-q4_k_m", ["m-UD-Q4_K_M.gguf"]),
        ("F16", ["m.f16.gguf"]),
        ("m-BF16.gguf", ["m-BF16.gguf"]),
        ("Q8_0", SPLIT),
    ],
)
def test_of_a_gguf_repository_only_the_named_type_is_downloaded(gguf_hub, caplog, quant, wanted):
    with caplog.at_level("INFO"):
        file = open_source(f"acme/model:{quant}").fetch()
    assert (file.read_text(), downloaded(gguf_hub)) == (wanted[0], set(wanted))
    assert f"Downloading {wanted[-1]} of acme/model" in caplog.text
    gguf_hub.requests.clear()
    assert (open_source(f"acme/model:{quant}").fetch(), gguf_hub.requests) == (file, [])


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("acme/model", "several GGUF files: .*m-Q4_K_M.gguf.* acme/model:QUANT"),
        ("acme/model:Q3_K_S", "no GGUF file for 'Q3_K_S'.*m-BF16.gguf"),
        ("./mine.gguf", "There is no file './mine.gguf'"),
        (__file__, "is no GGUF file"),
    ],
    ids=["no type", "unknown type", "no file", "other file"],
)
def test_a_gguf_source_that_leads_nowhere_is_explained(gguf_hub, source, reason):
    with pytest.raises(BadModel, match=reason):
        open_source(source)


def test_without_the_extra_a_gguf_file_is_not_downloaded(gguf_hub, monkeypatch):
    source = open_source("acme/model:F16")
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(BadModel, match=r"needs the extra `gguf`.*pip install"):
        source.fetch()
    assert downloaded(gguf_hub) == set()


@pytest.mark.anyio
async def test_what_cannot_be_served_is_refused_before_its_weights_come(hub, tmp_path):
    mlx = {"group_size": 64, "bits": 4}
    configs = {
        "AWQ.*gptqmodel": {"quantization_config": {"quant_method": "awq", "bits": 4}},
        "GPTQ.*optimum": {"quantization_config": {"quant_method": "gptq", "bits": 4}},
        "compressed.tensors": {"quantization_config": {"quant_method": "compressed-tensors"}},
        "quantisation 'exl2'": {"quantization_config": {"quant_method": "exl2"}},
        "MLX": {"quantization": mlx, "quantization_config": mlx},
        "architecture 'novel'": {"model_type": "novel"},
    }
    inference = Inference(Settings(models={"mine": "acme/model"}))
    try:
        for reason, config in configs.items():
            hub.files["config.json"] = json.dumps({"model_type": "llama"} | config)
            shutil.rmtree(tmp_path / "models--acme--model", ignore_errors=True)
            with pytest.raises(Unavailable, match=f"^Model 'mine' cannot .*{reason}.*GGUF.*`url`"):
                await inference.start()
    finally:
        await inference.close()
    assert not any(name.endswith(".safetensors") for name in downloaded(hub))
