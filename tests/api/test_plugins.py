import json
import shutil
import sys
from pathlib import Path

import pytest

from mmcore import LLM, StartupError
from mmcore.plugin import hookspecs
from support.chats import greedy, picture, user
from support.plugins import install_plugin

# A family of its own, which borrows another's hooks. Each test appends what it changes.
HERON = """
from dataclasses import replace
from mmcore.plugin import Graphs, hookimpl
from mmcore_smolvlm import hooks as borrowed
from mmcore_smolvlm.hooks import *

@hookimpl
def mmcore_families():
    return ["heron"]

@hookimpl
def mmcore_load_tokenizer():
    return None

@hookimpl
def mmcore_claim(checkpoint):
    if checkpoint.config["model_type"] == "heron":
        disguised = replace(checkpoint)
        disguised.config["model_type"] = "idefics3"
        return replace(borrowed.mmcore_claim(disguised), family="heron", api_version=API)

API = 1
"""
WITH_FORWARD = """
@hookimpl
def mmcore_build_model(config, weights):
    model = borrowed.mmcore_build_model(config, weights)
    forward = model.decoder.forward
    model.decoder.forward = lambda hidden, batch: forward({hidden}, batch)
    return model
"""


@pytest.fixture
def heron(vision_model, tmp_path, monkeypatch):
    folder = shutil.copytree(Path(vision_model), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "model_type": "heron"}))

    def start(changes="", model=folder, **settings):
        monkeypatch.syspath_prepend(install_plugin(tmp_path, "heron", HERON + changes))
        return LLM(model, dtype="float32", **settings)

    yield start
    sys.modules.pop("heron", None)


def tokens(llm, *parts):
    return llm.chat([user(*parts)], greedy())[0].outputs[0].token_ids


def test_every_hook_is_called(heron, vision_model, tmp_path):
    names = [name for name in vars(hookspecs) if name.startswith("mmcore_")]
    spying = f"""
import functools
called = set()
def spy(hook):
    @functools.wraps(hook)
    def spied(*args):
        called.add(hook.__name__)
        return hook(*args)
    return spied
for name in {names}:
    globals()[name] = spy(globals()[name])
"""
    heron(spying)
    (tmp_path / "config.json").write_text('{"model_type": "egret"}')
    with pytest.raises(StartupError, match=r"egret.*heron"):
        LLM(tmp_path)

    assert sys.modules["heron"].called == set(names)


def test_a_plugin_that_fails_to_import_is_reported_and_skipped(heron, vision_model, caplog):
    assert len(tokens(heron("import missing_library", model=vision_model), "fox")) == 8
    assert "heron failed and was skipped: ModuleNotFoundError" in caplog.text


def test_a_plugin_for_a_newer_api_is_refused(heron):
    with pytest.raises(StartupError, match=r"needs plugin API 7.*has 1"):
        heron("API = 7")


def test_a_missing_hook_is_named(heron):
    with pytest.raises(StartupError, match="lacks mmcore_merge"):
        heron("del mmcore_merge")


@pytest.mark.parametrize(
    ("changes", "graph", "cause"),
    [
        ("", "captured", None),
        ("del mmcore_graphs", "eager", None),
        (WITH_FORWARD.format(hidden="hidden.clone()"), "captured", None),
        (WITH_FORWARD.format(hidden="hidden + 0 * float(hidden[0, 0])"), "eager", "heron.py:"),
        (
            WITH_FORWARD.format(hidden="hidden.new_tensor(hidden.tolist())"),
            "eager",
            "differ from eager",
        ),
    ],
    ids=["declared", "undeclared", "torch operation", "host read", "hidden host read"],
)
def test_graphs_are_declared_then_proved(heron, llm, caplog, changes, graph, cause):
    own = heron(changes)

    assert own._front.worker.graphs["decode"] == graph
    assert (cause in caplog.text) if cause else ("capture failed" not in caplog.text)
    assert tokens(own, picture(), "fox") == tokens(llm, picture(), "fox")


def test_a_merge_that_miscounts_fails_only_its_own_request(heron, llm):
    own = heron("""
@hookimpl
def mmcore_merge(pieces):
    return borrowed.mmcore_merge(pieces)[: -1 if len(pieces) == 4 else None]
""")

    bad, good = own.chat([[user(picture(size=(90, 20)))], [user(picture())]], greedy())

    assert (bad.outputs[0].finish_reason, "mmcore_merge" in bad.error) == ("error", True)
    assert good.outputs[0].token_ids == tokens(llm, picture())
