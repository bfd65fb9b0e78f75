"""Tensor names, published sizes, the configs that are refused, and memory at start-up."""

import math
from itertools import accumulate

import pytest
import torch
from safetensors.torch import load_file

from mmcore import LLM
from mmcore.plugin import StartupError
from mmcore.testing import (
    BoundPlugin,
    greedy,
)
from mmcore_phi3v.model import CropEncoder
from phi3v_checkpoints import (
    EMBED,
    FULL_SIZE,
    GOLDEN,
    PHI_3,
    PHI_3_5,
    STORED,
    TINY,
    assert_is_golden,
    published_shapes,
    variant,
    write_shards,
)


@pytest.mark.parametrize("keep_embed_tokens", [True, False])
def test_shards_and_other_tensor_names_load(tmp_path, keep_embed_tokens):
    stored = load_file(TINY / "model.safetensors")
    tensors = {name.replace(".vision_model.", "."): tensor for name, tensor in stored.items()}
    tensors[f"{EMBED}.wte.weight"] = tensors["model.embed_tokens.weight"].clone()
    if not keep_embed_tokens:
        del tensors["model.embed_tokens.weight"]
    write_shards(variant(tmp_path), tensors, tensors.get, 3)

    llm = LLM(str(tmp_path), dtype="float32")

    [result] = llm.chat(GOLDEN["wide_900x260"]["messages"], greedy(12, logprobs=0))
    assert_is_golden(result, "wide_900x260")


@pytest.mark.parametrize("config", [PHI_3, PHI_3_5, PHI_3 | dict.fromkeys(list(FULL_SIZE)[:6])])
def test_published_configs_take_exactly_the_published_tensors(tmp_path, config):
    shapes, family = published_shapes(), BoundPlugin(variant(tmp_path, **config))
    assert (len(shapes), sum(map(math.prod, shapes.values()))) == (592, 4_146_621_440)

    family.build_on_meta(shapes)

    assert (family.claim.decoder.max_length, family.claim.decoder.regime_lengths) == (
        131072,
        [4096],
    )


def test_a_missing_tensor_is_named(tmp_path):
    shapes = published_shapes()
    del shapes[f"{EMBED}.sub_GN"]

    with pytest.raises(StartupError, match="sub_GN"):
        BoundPlugin(variant(tmp_path, **PHI_3)).build_on_meta(shapes)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"embd_layer": {"projection_cls": "linear"}}, "projection_cls"),
        ({"embd_layer": {"use_hd_transform": False}}, "use_hd_transform"),
        ({"embd_layer": {"hd_transform_order": "sub"}}, "hd_transform_order"),
        ({"img_processor": {"type_feature": "cls_patch"}}, "type_feature"),
        ({"partial_rotary_factor": 0.75}, "partial_rotary_factor"),
        ({"rope_scaling": FULL_SIZE["rope_scaling"]}, "12 entries"),
        ({"rope_scaling": FULL_SIZE["rope_scaling"] | {"type": "yarn"}}, "yarn"),
        ({"num_crops": 0}, "num_crops"),
    ],
)
def test_unimplemented_options_are_refused(tmp_path, changes, named):
    with pytest.raises(StartupError, match=named):
        BoundPlugin(variant(tmp_path, **changes))


def test_stop_tokens_are_found_by_name(family):
    assert family.stop_token_ids == set(
        map(STORED.token_to_id, ["</s>", "<|end|>", "<|endoftext|>"])
    )


def test_the_encoders_peak_memory_in_half_is_the_same_at_128k_as_at_4k(monkeypatch):
    encode, peaks = CropEncoder.__call__, []

    def measured(self, crops):
        activities = [torch.profiler.ProfilerActivity.CPU]
        with torch.profiler.profile(activities=activities, profile_memory=True) as profiler:
            rows = yield from encode(self, crops)
        events = sorted(profiler.profiler.kineto_results.events(), key=lambda e: e.start_ns())
        peaks[-1].append(max(accumulate(e.nbytes() for e in events if e.name() == "[memory]")))
        return rows

    monkeypatch.setattr(CropEncoder, "__call__", measured)
    for context in (4096, 131072):
        peaks.append([])
        LLM(str(TINY), dtype="half", max_model_len=context)

    assert max(peaks[0]) == max(peaks[1]) > 336 * 336 * 3
