"""Fixtures that run the `mmcore` command in this process."""

from types import SimpleNamespace

import pytest
import transformers

from mmcore import EngineArgs
from mmcore.api.client import EngineClient
from mmcore.cli import main
from support.chats import picture, user
from support.videos import CONTEXT, QWEN


@pytest.fixture(scope="package")
def shared_client(vision_model):
    client = EngineClient(EngineArgs(model=vision_model, dtype="float32", enforce_eager=True))
    yield client
    client.shutdown()


@pytest.fixture(scope="module")
def video_client():
    client = EngineClient(EngineArgs(model=str(QWEN), dtype="float32", max_model_len=CONTEXT))
    yield client
    client.shutdown()


@pytest.fixture
def command(shared_client, vision_model, monkeypatch, tmp_path):
    """Runs `mmcore` in the test's folder, on an engine that is loaded once for all tests."""
    return _command(shared_client, vision_model, monkeypatch, tmp_path)


@pytest.fixture
def video_command(video_client, monkeypatch, tmp_path):
    """Likewise, with a model that takes video."""
    return _command(video_client, QWEN, monkeypatch, tmp_path)


def _command(client, model, monkeypatch, folder):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(client, "shutdown", lambda: None)
    for module in ("mmcore.batch.job", "mmcore.chat.local"):
        monkeypatch.setattr(f"{module}.EngineClient", lambda args: client)
    return lambda name, *words: main([name, "--model", str(model), *map(str, words)])


@pytest.fixture(scope="package")
def tagged(server, vision_model):
    """The answer to "what" about `picture()`, with its special tokens, read by transformers."""
    tokens = 40
    reply = server.chat([user(picture(), "what")], max_tokens=tokens, ignore_eos=False).json()
    tokenizer = transformers.AutoTokenizer.from_pretrained(vision_model)
    ids = [token for token in reply["choices"][0]["token_ids"] if token != tokenizer.eos_token_id]
    kept, skipped = (tokenizer.decode(ids, skip_special_tokens=skip) for skip in (False, True))
    assert kept != skipped
    return SimpleNamespace(flags=("--max-tokens", str(tokens)), kept=kept, skipped=skipped)


@pytest.fixture
def refusal(monkeypatch, tmp_path, capsys):
    """Runs `mmcore`, which must fail before it loads a model, and returns what it said."""

    def run(*words):
        with monkeypatch.context() as patch:
            for module in ("mmcore.batch.job", "mmcore.chat.local"):
                patch.setattr(f"{module}.EngineClient", lambda args: pytest.fail("It was loaded."))
            assert main([*map(str, words)]) == 1
        return capsys.readouterr().err

    monkeypatch.chdir(tmp_path)
    return run
