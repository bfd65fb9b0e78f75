"""The published models' shapes, and the sizes of images, with no weights."""

import json
import math
import shutil

import pytest
import torch
import transformers
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from mmcore import StartupError
from mmcore.plugin import ImageOptions
from mmcore.testing import BoundPlugin
from qwen3_5_checkpoints import TINY
from qwen3_5_published import PROCESSOR, SIZES, published_config


def write(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    shutil.copy(TINY / "tokenizer.json", folder)
    return folder


def transformers_shapes(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = getattr(transformers, config.architectures[0])(config)
    return {key: tensor.shape for key, tensor in model.named_parameters()}


def multi_token_head(shapes, width):
    """transformers does not build it: a projection, three norms and a layer of full attention."""
    layer = {
        f"mtp.layers.0.{key.partition('.layers.3.')[2]}": shape
        for key, shape in shapes.items()
        if ".layers.3." in key
    }
    norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    return (
        layer | {f"mtp.{n}.weight": (width,) for n in norms} | {"mtp.fc.weight": (width, 2 * width)}
    )


@pytest.mark.parametrize("name", SIZES)
def test_each_published_size_takes_its_published_tensors(tmp_path, name):
    shapes = transformers_shapes(write(tmp_path, published_config(name)))
    shapes |= multi_token_head(shapes, SIZES[name].width)

    assert sum(map(math.prod, shapes.values())) == SIZES[name].parameters
    assert BoundPlugin(tmp_path).build_on_meta(shapes).draft_head


@pytest.mark.parametrize("name", ["9B", "35B-A3B"])
def test_keys_that_are_left_out_take_the_defaults_of_their_class(tmp_path, name):
    config = published_config(name)
    config["text_config"] = {"num_hidden_layers": 4}
    config["vision_config"] = {"out_hidden_size": SIZES[name].width}
    plugin = BoundPlugin(write(tmp_path, config))
    theirs, ours = (
        transformers.AutoConfig.from_pretrained(tmp_path).text_config,
        plugin.claim.decoder,
    )

    plugin.build_on_meta(transformers_shapes(tmp_path))
    assert ours.rope_theta == theirs.rope_parameters["rope_theta"]
    assert ours.rotary_dim == theirs.head_dim * theirs.rope_parameters["partial_rotary_factor"]
    assert ours.norm_epsilon == theirs.rms_norm_eps
    assert ours.max_length == theirs.max_position_embeddings


@pytest.mark.parametrize("size", [(1, 1), (255, 257), (640, 480), (1920, 1080), (4032, 3024)])
def test_image_sizes_are_the_published_processors(tmp_path, size):
    plugin = BoundPlugin(write(tmp_path, published_config("4B")))
    least, most = PROCESSOR["size"].values()

    whole = plugin.plan_image(*size, ImageOptions(settings={"max_pixels": most}))

    assert whole.layout[::-1] == smart_resize(*size[::-1], 32, least, most)
    assert plugin.plan_image(*size).layout[::-1] == smart_resize(*size[::-1], 32, least, 1 << 21)
    assert len(plugin.plan_image(*size, ImageOptions(low_detail=True)).token_ids) <= 256


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"output_gate_type": "sigmoid"}, "output_gate_type to be swish"),
        ({"layer_types": ["sliding_attention"] * 24}, "linear_attention or full_attention"),
        ({"layer_types": ["linear_attention"]}, "24 layers, but layer_types lists 1"),
        ({"rope_parameters": {"mrope_section": [32]}}, r"mrope_section is \[32\]"),
    ],
)
def test_what_cannot_be_served_is_refused(tmp_path, changes, message):
    with pytest.raises(StartupError, match=message):
        BoundPlugin(write(tmp_path, published_config("2B", **changes)))
