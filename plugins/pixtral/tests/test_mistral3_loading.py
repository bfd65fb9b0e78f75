"""The published sizes of the models with a patch merger, their images, and what is not served."""

import math

import numpy as np
import pytest
import torch
import transformers
from mistral_common.protocol.instruct.chunk import ImageChunk
from mistral_common.tokens.tokenizers.image import ImageConfig, ImageEncoder, SpecialImageIDs
from PIL import Image

from mistral_format import native_name
from mmcore.plugin import Checkpoint, ImageOptions, StartupError
from mmcore.testing import BoundPlugin, TransformersReference, random_image
from mmcore_pixtral.hooks import mmcore_claim
from pixtral_checkpoints import BREAK, END, IMG, copied, edit, family

# The decoder's width, MLP width and layers, whether its head is tied, and the model's parameters.
PUBLISHED = {
    "Mistral-Small-24B": ("mistral3", 5120, 32768, 40, False, 24_011_361_280),
    "Ministral-3-3B": ("ministral3", 3072, 9216, 26, True, 3_849_090_048),
    "Ministral-3-8B": ("ministral3", 4096, 14336, 34, False, 8_918_026_240),
    "Ministral-3-14B": ("ministral3", 5120, 16384, 40, False, 13_945_031_680),
    "LightOnOCR-1B": ("lighton_ocr", 1024, 3072, 28, True, 1_005_647_872),
}
TOWER = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24}
TOWER |= {"num_attention_heads": 16, "image_size": 1540}
merging = pytest.mark.parametrize("form", ["ministral3", "ministral3_native", "lighton_ocr"])


@pytest.mark.parametrize("name", PUBLISHED)
def test_each_published_size_takes_exactly_transformers_tensors(tmp_path, name):
    form, width, hidden, layers, tied, parameters = PUBLISHED[name]
    is_ocr, file = form == "lighton_ocr", tmp_path / "config.json"
    text = {"hidden_size": width, "intermediate_size": hidden, "num_hidden_layers": layers}
    text |= {"num_attention_heads": 16 if is_ocr else 32, "num_key_value_heads": 8, "head_dim": 128}
    text |= {"vocab_size": 151936 if is_ocr else 131072, "tie_word_embeddings": tied or ...}
    copied(tmp_path, form)
    edit(file, "text_config", **text, layer_types=...)
    edit(file, "vision_config", **TOWER, head_dim=64)
    bound = BoundPlugin(tmp_path)
    kind = getattr(transformers, bound.claim.reference)
    with torch.device("meta"):
        model = kind(kind.config_class.from_pretrained(tmp_path, tie_word_embeddings=tied))
    shapes = {name: tensor.shape for name, tensor in model.named_parameters()}
    assert sum(map(math.prod, shapes.values())) == parameters

    bound.build_on_meta(shapes)

    if not is_ocr:
        file = tmp_path / "params.json"
        copied(tmp_path, "ministral3_native")
        edit(file, dim=width, hidden_dim=hidden, n_layers=layers, tied_embeddings=tied)
        edit(file, n_heads=32, n_kv_heads=8, head_dim=128, vocab_size=131072)
        edit(file, "vision_encoder", **TOWER)
        native = BoundPlugin(tmp_path, tokenizer_mode="mistral")
        native.build_on_meta({native_name(name): shape for name, shape in shapes.items()})


def sizes(count):
    rng = np.random.default_rng(0)
    return [(1540, 1540), (1541, 29), *map(tuple, rng.integers(60, 2400, (count, 2)).tolist())]


@pytest.mark.parametrize("form", ["ministral3", "lighton_ocr"])
def test_images_of_the_published_size_equal_the_processors(tmp_path, form):
    folder = copied(tmp_path, form)
    edit(tmp_path / "processor_config.json", "image_processor", size={"longest_edge": 1540})
    bound = BoundPlugin(folder)
    reference = TransformersReference(folder, bound.claim.reference)
    for size in sizes(8):
        inputs = reference.inputs(bound.claim.image_marker, [Image.new("RGB", size)])

        plan = bound.plan_image(*size)

        assert plan.token_ids == [token for token in inputs["input_ids"][0].tolist() if token != 1]
        assert plan.layout[::-1] == tuple(inputs["image_sizes"][0].tolist())


def test_images_of_the_published_size_take_mistral_commons_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr(  # which needs OpenCV, and has no part in the tokens
        "mistral_common.tokens.tokenizers.image.transform_image", lambda *_: None
    )
    encoder = ImageEncoder(ImageConfig(14, 1540, 2), SpecialImageIDs(IMG, BREAK, END))
    folder = copied(tmp_path, "ministral3_native")
    edit(tmp_path / "tekken.json", "image", max_image_size=1540)
    bound = BoundPlugin(folder)

    for size in sizes(100):
        expected = encoder(ImageChunk(image=Image.new("1", size))).tokens
        assert bound.plan_image(*size).token_ids == expected


@merging
def test_planned_and_merged_rows_agree_down_to_one_pixel(form):
    bound = family(form)
    model = bound.build_model()
    for size in [(1, 1), (3000, 1), (14, 43), (29, 29), (500, 333)]:
        plan = bound.plan_image(*size)

        [rows] = bound.encode(model, bound.cut_image(random_image(0, size), plan))

        assert len(rows) == plan.pieces[0].rows == plan.token_ids.count(IMG) > 0


@merging
def test_low_detail_and_a_token_limit_shrink_a_merged_image(form):
    def features(**options):
        return len(family(form).plan_image(900, 900, ImageOptions(**options)).feature_positions)

    assert (features(), features(low_detail=True)) == (7 * 7, 2 * 2)
    assert features(settings={"size": {"longest_edge": 112}}) == 4 * 4
    assert 16 <= features(settings={"max_image_tokens": 20}) <= 20


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("text_config", {"model_type": "mistral4"}),
        ("text_config", {"model_type": "qwen3", "use_sliding_window": True}),
        ("vision_config", {"model_type": "siglip_vision_model"}),
    ],
)
def test_another_decoder_or_tower_is_left_to_other_plugins(tmp_path, part, change):
    folder = copied(tmp_path, "ministral3", "ministral3_native")
    edit(tmp_path / "config.json", part, **change)

    assert mmcore_claim(Checkpoint.locate(folder)) is None


def test_a_number_format_that_mmcore_lacks_is_refused(tmp_path):
    folder = copied(tmp_path, "ministral3_native")
    edit(tmp_path / "params.json", quantization={"qformat_weight": "fp8_e5m2"})

    with pytest.raises(StartupError, match=r"fp8_e5m2.*original checkpoint"):
        BoundPlugin(folder)


def test_a_head_that_the_config_promises_must_be_there(tmp_path):
    folder = copied(tmp_path, "ministral3")
    edit(tmp_path / "config.json", tie_word_embeddings=False)
    edit(tmp_path / "config.json", "text_config", tie_word_embeddings=False)

    with pytest.raises(StartupError, match="lm_head"):
        BoundPlugin(folder).build_model()


def test_transformers_is_no_reference_for_chats_that_tekken_encodes(tmp_path):
    folder = copied(tmp_path, "ministral3", "ministral3_native")
    assert BoundPlugin(folder).claim.reference == "Mistral3ForConditionalGeneration"

    (tmp_path / "chat_template.jinja").unlink()

    assert BoundPlugin(folder).claim.reference == "golden.json"
