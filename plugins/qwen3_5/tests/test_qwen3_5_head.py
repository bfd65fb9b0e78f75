"""When the multi-token head is read. The core's tests/speculation checks what it computes."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from mmcore.testing import BoundPlugin
from qwen3_5_checkpoints import write_checkpoint

QUERIES = "mtp.layers.0.self_attn.q_proj.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("head"), head=True, tower=False)


def changed(original, folder, change):
    shutil.copytree(original, folder, dirs_exist_ok=True)
    save_file(change(load_file(original / "model.safetensors")), folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"mtp_num_hidden_layers": 1}))
    return folder


@pytest.mark.parametrize(
    ("method", "read"), [(None, True), ("mtp", True), ("ngram", False), ("none", False)]
)
def test_the_head_is_read_only_if_it_may_draft(original, method, read):
    model = BoundPlugin(original, speculative_config=method).build_model()

    assert (model.draft_head is not None) == read


def test_a_config_may_name_a_head_that_the_weights_lack(original, tmp_path, caplog):
    folder = changed(original, tmp_path, lambda t: {n: t[n] for n in t if "mtp" not in n})

    assert BoundPlugin(folder).build_model().draft_head is None
    assert "head" not in caplog.text


def test_further_layers_of_the_head_are_left_unread(original, tmp_path):
    second = QUERIES.replace(".0.", ".1.")
    folder = changed(original, tmp_path, lambda t: t | {second: t[QUERIES].clone()})

    assert BoundPlugin(folder).build_model().draft_head


@pytest.mark.parametrize(
    "damage",
    [lambda t: t | {QUERIES: t[QUERIES][1:]}, lambda t: {n: t[n] for n in t if n != QUERIES}],
    ids=["a wrong shape", "a missing tensor"],
)
def test_a_damaged_head_is_left_out_with_a_warning(original, tmp_path, caplog, damage):
    model = BoundPlugin(changed(original, tmp_path, damage)).build_model()

    assert model.draft_head is None
    assert "will not draft" in caplog.text and QUERIES in caplog.text
