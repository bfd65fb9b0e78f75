import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from mmcore import LLM, StartupError
from support.chats import greedy
from support.loopback import loopback_server

NORM = "model.norm.weight"


@pytest.fixture
def folder(text_model, tmp_path):
    return shutil.copytree(Path(text_model), tmp_path / "model")


def tokens(model, **settings):
    return LLM(model, **settings).generate("fox", greedy())[0].outputs[0].token_ids


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda tensors: tensors.pop(NORM), f"lacks the tensor {NORM}"),
        (lambda tensors: tensors.update({NORM: torch.ones(5)}), rf"{NORM} has shape \[5\].*\[72\]"),
        (
            lambda tensors: tensors.update({"model.extra": torch.ones(1)}),
            "account for: model.extra",
        ),
    ],
)
def test_a_missing_misshapen_or_unexpected_tensor_is_named(folder, change, why):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")

    with pytest.raises(StartupError, match=why):
        LLM(folder)


@pytest.mark.parametrize(
    ("file", "content", "why"),
    [
        ("config.json", None, "no config.json"),
        ("config.json", "{", "not valid JSON"),
        (
            "config.json",
            '{"architectures": ["HeronForCausalLM"]}',
            "HeronForCausalLM.*llama.*mistral.*smolvlm",
        ),
        ("config.json", '{"quantization_config": {"bits": 4}}', "quantised"),
        ("model.safetensors", None, "no weights"),
        ("model.safetensors", "version https://git-lfs", "fetch it again"),
        ("tokenizer.json", None, "--tokenizer"),
    ],
)
def test_a_broken_folder_is_explained(folder, file, content, why):
    (folder / file).unlink()
    if content:
        (folder / file).write_text(content)

    with pytest.raises(StartupError, match=why):
        LLM(folder)


def test_pickled_weights_and_a_separate_tokenizer(folder, text_model):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    (folder / "tokenizer.json").unlink()

    assert tokens(folder, tokenizer=text_model) == tokens(text_model)


def test_shards_need_no_index(folder, text_model):
    tensors = load_file(folder / "model.safetensors")
    save_file({NORM: tensors.pop(NORM)}, folder / "model-00001-of-00002.safetensors")
    save_file(tensors, folder / "model-00002-of-00002.safetensors")
    (folder / "model.safetensors").unlink()

    assert tokens(folder) == tokens(text_model)


def test_dummy_weights_need_no_file(folder):
    (folder / "model.safetensors").unlink()

    assert len(tokens(folder, load_format="dummy")) == 8


def test_a_length_beyond_the_models_is_refused(text_model):
    with pytest.raises(StartupError, match="at most 1024"):
        LLM(text_model, max_model_len=2048)


def test_generation_config_gives_the_default_sampling(folder):
    (folder / "generation_config.json").write_text('{"temperature": 0.3, "top_k": 7}')

    defaults = LLM(folder).get_default_sampling_params()

    assert (defaults.temperature, defaults.top_k, defaults.top_p) == (0.3, 7, 1.0)


def load_from_hub(folder, name, cache):
    """Returns the process's errors, and the files that it fetched from a stand-in for the Hub."""
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    files |= dict.fromkeys(
        ["pytorch_model.bin", "consolidated.safetensors", "onnx/config.json"], b"x"
    )
    commit, fetched = "a" * 40, []

    def answer(request):
        path = request.path.partition("?")[0]
        if "/tree/" in path:
            listing = [
                {"type": "file", "path": n, "size": len(d), "oid": hashlib.sha1(d).hexdigest()}
                for n, d in files.items()
            ]
            return 200, {}, json.dumps(listing).encode()
        if path.startswith("/api/models/"):
            siblings = [{"rfilename": file} for file in files]
            return 200, {}, json.dumps({"id": name, "sha": commit, "siblings": siblings}).encode()
        file = path.partition(f"/resolve/{commit}/")[2]
        if "gated" in path:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if file not in files:
            return 404, {}, b""
        fetched.append(file)
        return (
            200,
            {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[file]).hexdigest()},
            files[file],
        )

    with loopback_server(answer) as url:
        script = f"import mmcore; mmcore.LLM({name!r}, download_dir={str(cache)!r})"
        env = {
            **os.environ,
            "HF_ENDPOINT": url,
            "HF_HOME": str(cache / "home"),
            "HF_HUB_OFFLINE": "0",
        }
        run = subprocess.run(
            [sys.executable, "-c", script], env=env, capture_output=True, text=True
        )
    return run, set(fetched)


def test_only_the_weight_format_in_use_is_downloaded(folder, tmp_path):
    run, fetched = load_from_hub(folder, "owner/model", tmp_path / "cache")

    assert run.returncode == 0, run.stderr
    assert fetched == {path.name for path in folder.iterdir()}


def test_a_gated_repository_explains_the_token(folder, tmp_path):
    run, _ = load_from_hub(folder, "owner/gated", tmp_path / "cache")

    assert "owner/gated is gated" in run.stderr.splitlines()[-1]
    assert "HF_TOKEN" in run.stderr.splitlines()[-1]
