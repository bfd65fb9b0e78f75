"""Names, folders and caches that are not a plain, whole checkpoint."""

import hashlib
import json
import shutil
from functools import partial
from pathlib import Path

import huggingface_hub
import pytest
import safetensors.torch
import torch

from mmcore import LLM, EngineArgs, StartupError
from mmcore.api.frontend import open_family
from support.chats import greedy
from support.loopback import loopback_server

COMMITS = {"main": "a" * 40, "other": "b" * 40}
ADAPTER = {
    "adapter_config.json": b'{"base_model_name_or_path": "owner/base"}',
    "adapter_model.safetensors": b"x",
}


class Hub:
    """Stands in for a mirror of the Hub, whose 404s do not say what is missing."""

    def __init__(self, files, cache):
        self.files, self.cache, self.requests = files, cache, []

    def answer(self, request):
        path = request.path.partition("?")[0]
        self.requests.append(request)
        if "/tree/" in path and path.rpartition("/")[2] in COMMITS.values():
            listing = [
                {"type": "file", "path": n, "size": len(d), "oid": hashlib.sha1(d).hexdigest()}
                for n, d in self.files.items()
            ]
            return 200, {}, json.dumps(listing).encode()
        if commit := COMMITS.get(path.partition("/revision/")[2]):
            return 200, {}, json.dumps({"id": "owner/model", "sha": commit}).encode()
        commit, _, file = path.partition("/resolve/")[2].partition("/")
        if file not in self.files:
            return 404, {}, b""
        etag = hashlib.sha1(self.files[file]).hexdigest()
        return 200, {"X-Repo-Commit": commit, "ETag": etag}, self.files[file]

    def args(self, **settings):
        return EngineArgs("owner/model", download_dir=self.cache, **settings)

    def cache_all_but(self, *files):
        huggingface_hub.snapshot_download(
            "owner/model", cache_dir=self.cache, ignore_patterns=files
        )


@pytest.fixture
def hub(vision_model, tmp_path, monkeypatch):
    files = {path.name: path.read_bytes() for path in Path(vision_model).iterdir()}
    hub = Hub({**files, "trainer_state.json": b"{}"}, tmp_path / "cache")
    with loopback_server(hub.answer) as url:
        set_constant = partial(monkeypatch.setattr, huggingface_hub.constants)
        set_constant("ENDPOINT", url)  # the client reads HF_ENDPOINT into these two on import
        set_constant(
            "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        set_constant("HF_HUB_OFFLINE", False)
        set_constant("HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        assert huggingface_hub.HfApi().endpoint == url
        assert huggingface_hub.hf_hub_url("owner/model", "file").startswith(url)
        hub.go_offline = partial(set_constant, "HF_HUB_OFFLINE", True)
        yield hub


@pytest.mark.parametrize("revision", [None, COMMITS["main"]])
def test_offline_a_cache_without_the_unread_files_loads(hub, llm, revision):
    hub.cache_all_but("trainer_state.json")
    hub.go_offline()

    offline = LLM.from_engine_args(hub.args(dtype="float32", revision=revision))

    ours, whole = (one.generate("fox", greedy())[0].outputs[0] for one in (offline, llm))
    assert ours.token_ids == whole.token_ids


@pytest.mark.parametrize("file", ["config.json", "processor_config.json", "model.safetensors"])
def test_offline_a_missing_file_that_matters_is_named(hub, file):
    hub.cache_all_but(file)
    hub.go_offline()

    with pytest.raises(StartupError, match=f"^{file} of owner/model is not in the cache"):
        LLM.from_engine_args(hub.args())


def test_offline_missing_sampling_defaults_are_a_warning(hub, caplog):
    hub.cache_all_but("generation_config.json")
    hub.go_offline()

    open_family(hub.args())

    assert "generation_config.json of owner/model is not in the cache" in caplog.text


@pytest.mark.parametrize("revision", ["untied", "c" * 40])
def test_a_missing_revision_is_named(hub, revision):
    hub.cache_all_but()

    with pytest.raises(StartupError, match=f"revision '{revision}' .* not found. Check --revision"):
        open_family(hub.args(revision=revision))
    hub.go_offline()
    with pytest.raises(StartupError, match=f"revision '{revision}' .* not in the cache"):
        open_family(hub.args(revision=revision))


def test_the_token_and_the_tokenizers_revision_reach_the_hub(hub):
    family = open_family(hub.args(hf_token="hf_mine", tokenizer_revision="other"))
    family.checkpoint.weight_files()

    assert family.checkpoint.folder.name == COMMITS["main"]
    assert family.source.tokenizer.folder.name == COMMITS["other"]
    assert {request.headers["Authorization"] for request in hub.requests} == {"Bearer hf_mine"}


@pytest.mark.parametrize(
    ("files", "why"),
    [
        ({"model-Q4_K_M.gguf": b"GGUF"}, "GGUF is not supported"),
        ({"model-Q4_K_M.gguf": b"GGUF", "config.json": b'{"a": 1}'}, "GGUF is not supported"),
    ],
)
def test_gguf_is_called_that_in_a_folder_or_a_repository(hub, tmp_path, files, why):
    hub.files = files
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)

    for args in (hub.args(), EngineArgs(tmp_path)):
        with pytest.raises(StartupError, match=why):
            open_family(args)


@pytest.mark.parametrize("others", [{}, {"config.json": b'{"a": 1}'}])
def test_an_adapters_repository_is_loaded_with_its_base(hub, text_model, others):
    halves = {"A": torch.ones(8, 72), "B": torch.ones(72, 8)}
    tensors = {f"layers.0.self_attn.q_proj.lora_{half}.weight": t for half, t in halves.items()}
    hub.files = {
        "adapter_config.json": json.dumps({"base_model_name_or_path": text_model}).encode(),
        "adapter_model.safetensors": safetensors.torch.save(tensors),
        "checkpoint-10/adapter_model.safetensors": b"x",
        **others,
    }

    source = open_family(hub.args(lora_modules=["again=owner/model"])).source

    assert (source.name, source.checkpoint.name) == ("owner/model", text_model)
    assert [adapter.rank for adapter in source.adapters] == [8]


def test_an_adapter_beside_whole_weights_is_a_warning(text_model, tmp_path, caplog):
    folder = shutil.copytree(text_model, tmp_path / "model")
    for name, content in ADAPTER.items():
        (folder / name).write_bytes(content)

    open_family(EngineArgs(folder))

    assert "adapter, which is not applied" in caplog.text


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("here.gguf", "GGUF is not supported"),
        ("./absent.GGUF", "GGUF is not supported"),
        ("owner/model-GGUF/model-Q8_0.gguf", "GGUF is not supported"),
        ("owner/model-GGUF:Q4_K_M", "GGUF is not supported"),
        ("https://huggingface.co/owner/model/tree/main", "Name the repository: owner/model$"),
        ("owner/model@untied", "owner/model --revision untied"),
    ],
)
def test_a_name_from_another_tool_is_explained(hub, tmp_path, monkeypatch, name, why):
    monkeypatch.chdir(tmp_path)
    Path("here.gguf").write_bytes(b"GGUF")

    with pytest.raises(StartupError, match=why):
        LLM(name)
    assert not hub.requests


def test_the_folder_above_a_checkpoint_points_to_it(hub):
    hub.cache_all_but()

    with pytest.raises(StartupError, match=f"Name that: .*snapshots/{COMMITS['main']}$"):
        LLM(hub.cache / "models--owner--model")
