import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from mmcore import LLM, StartupError
from mmcore.family.discovery import discover
from mmcore.family.plan_checks import fault_in
from mmcore.plugin import API_VERSION, ImagePlan, InvalidRequest, PiecePlan, TextConfig, hookspecs
from support.chats import greedy, picture, user
from support.families import claimed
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
def mmcore_is_fallback():
    return False

@hookimpl
def mmcore_probes():
    return []

@hookimpl
def mmcore_load_tokenizer():
    return None

@hookimpl
def mmcore_merge():
    return None

@hookimpl
def mmcore_tool_format():
    return None

@hookimpl
def mmcore_thinking_format():
    return None

@hookimpl
def mmcore_claim(checkpoint):
    if checkpoint.config["model_type"] == "heron":
        disguised = replace(checkpoint)
        disguised.config["model_type"] = "idefics3"
        return replace(borrowed.mmcore_claim(disguised), family="heron")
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
@hookimpl
def mmcore_claim(checkpoint, without_video=mmcore_claim):
    claim = without_video(checkpoint)
    return claim and replace(claim, video_marker="<video>")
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
    llm = heron(spying)
    assert llm._frontend.family.tool_format is None
    video = [picture()], {"fps": 2}
    llm.generate({"prompt": "<video>", "multi_modal_data": {"video": video}}, greedy(1))
    (tmp_path / "config.json").write_text('{"model_type": "egret"}')
    with pytest.raises(StartupError, match=r"egret.*heron"):
        LLM(tmp_path)

    assert sys.modules["heron"].called == set(names)


def test_a_plugin_that_fails_to_import_is_reported_and_skipped(heron, vision_model, caplog):
    assert len(tokens(heron("import missing_library", model=vision_model), "fox")) == 8
    assert "heron failed and was skipped: ModuleNotFoundError" in caplog.text


@pytest.mark.parametrize(
    "changes",
    [
        "MMCORE_API_VERSION = 7",
        "MMCORE_API_VERSION = int('7')",
        "from mmcore.plugin import Hologram\nMMCORE_API_VERSION: int = 7",
        "MMCORE_API_VERSION = 7\n@hookimpl\ndef mmcore_plan_hologram(): ...",
    ],
    ids=["plain", "computed", "unknown name", "unknown hook"],
)
def test_a_plugin_for_a_newer_api_is_refused(heron, changes):
    with pytest.raises(StartupError, match=rf"heron.*needs plugin API 7.*has {API_VERSION}"):
        heron(changes)

    [listed] = [plugin for plugin in discover() if plugin.name == "heron"]
    assert (listed.api_version, listed.version, listed.hooks) == (7, "1.0", None)


def test_plugins_are_described_without_a_checkpoint():
    plugins = {plugin.name: plugin for plugin in discover()}

    assert plugins["text"].families == ("llama", "mistral")
    smolvlm = plugins["smolvlm"]
    assert (smolvlm.distribution, smolvlm.families) == ("mmcore-smolvlm", ("smolvlm",))
    assert (smolvlm.api_version, smolvlm.failure) == (5, None)


def test_a_flag_chooses_between_plugins_that_claim_one_checkpoint(heron, vision_model):
    rival = """
@hookimpl
def mmcore_claim(checkpoint):
    return replace(borrowed.mmcore_claim(checkpoint), family="heron")
"""
    with pytest.raises(StartupError, match="--plugin heron or --plugin smolvlm"):
        heron(rival, model=vision_model)

    for name, family in ("heron", "heron"), ("mmcore-smolvlm", "smolvlm"):
        assert claimed(vision_model, plugin=name).claim.family == family
    with pytest.raises(StartupError, match=r"'egret', which is not installed.*heron"):
        claimed(vision_model, plugin="egret")
    with pytest.raises(StartupError, match="text does not serve"):
        claimed(vision_model, plugin="text")


def test_a_plugin_that_ignores_the_scale_falls_back_to_low_detail(heron):
    own = heron("""
@hookimpl
def mmcore_plan_image(config, tokenizer, width, height, options):
    return borrowed.mmcore_plan_image(config, tokenizer, width, height, replace(options, scale=1))
""")
    family = own._frontend.family

    def plan(**settings):
        return family.plan_image(90, 90, family.image_options(settings=settings))

    assert [len(plan(max_image_tokens=limit).pieces) for limit in (1000, 120)] == [10, 1]
    with pytest.raises(InvalidRequest, match="at least 19 tokens"):
        plan(max_image_tokens=18)


@pytest.mark.parametrize(
    ("axes", "offsets", "cause"),
    [
        ((), [[0, 1]], "rope_axes"),
        ((0, 1), [[0, 1]], "rope_axes"),
        ((0, 1), [[0, 1], [0]], "1 rope offsets for a run of 2"),
        ((0, 1), [[0, 1], [0, -1]], "negative"),
    ],
)
def test_rope_offsets_must_fit_the_run_and_the_decoder(axes, offsets, cause):
    decoder = replace(TextConfig.from_transformers({}), rope_axes=axes)
    plan = ImagePlan(
        token_ids=[0, 0], pieces=[PiecePlan(2, 2)], feature_positions=[0, 1], rope_offsets=offsets
    )

    assert cause in fault_in(plan, decoder)


def test_a_missing_hook_is_named(heron):
    with pytest.raises(StartupError, match="lacks mmcore_cut_image"):
        heron("del mmcore_cut_image")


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

    assert own._frontend.worker_info.graphs["decode"] == graph
    assert (cause in caplog.text) if cause else ("capture failed" not in caplog.text)
    assert tokens(own, picture(), "fox") == tokens(llm, picture(), "fox")


def test_a_merge_that_miscounts_fails_only_its_own_request(heron, llm):
    own = heron("""
@hookimpl
def mmcore_merge(pieces):
    import torch
    return torch.cat(pieces)[: -1 if len(pieces) == 4 else None]
""")

    bad, good = own.chat([[user(picture(size=(90, 20)))], [user(picture())]], greedy())

    assert (bad.outputs[0].finish_reason, "mmcore_merge" in bad.error) == ("error", True)
    assert good.outputs[0].token_ids == tokens(llm, picture())
