"""Answers in float32, against transformers'."""

from functools import cache
from unittest.mock import patch

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from gemma4_checkpoints import (
    DATA,
    FULL,
    SLIDING,
    VARIANTS,
    save,
    text_config,
    write_checkpoint,
    write_json,
    write_tokenizer,
)
from mmcore import LLM
from mmcore.plugin import InvalidRequest
from mmcore.testing import (
    BoundPlugin,
    TransformersReference,
    check_golden,
    greedy,
    logprobs_of,
    message,
    random_image,
    random_video,
    read_golden,
)
from mmcore_gemma4 import decoder

TWO_IMAGES = [message("user", random_image(1), "or", random_image(2, (50, 130)), "a fox?")]


@pytest.fixture(scope="module")
def engine():
    return cache(lambda variant: LLM(DATA / variant, dtype="float32"))


@pytest.fixture(scope="module")
def reference():
    return TransformersReference(DATA / "small")


def assert_equal(llm, cases):
    return check_golden(llm, cases, tolerance=2e-4)


@pytest.mark.parametrize("variant", VARIANTS)
def test_goldens_in_one_batch(engine, variant):
    assert_equal(engine(variant), read_golden(DATA / variant / "golden.json"))


def test_odd_sizes(engine, reference):
    sizes = [(1, 1), (17, 95), (120, 84), (333, 5), (3, 3000)]
    cases = [reference.case(s, [message("user", random_image(1, s), "fox?")], 2) for s in sizes]

    assert_equal(engine("small"), cases)


def test_max_soft_tokens_is_the_processors():
    settings = {"mm_processor_kwargs": {"max_soft_tokens": 140}}
    case = TransformersReference(DATA / "dense", **settings).case("two", TWO_IMAGES, 3)

    assert_equal(LLM(DATA / "dense", dtype="float32", **settings), [case])
    assert case["prompt_token_count"] > 2 * 120


def test_a_raw_prompt_may_be_text_or_the_processors_ids(engine, reference):
    case = reference.case("raw", [message("user", random_image(), "fox?")], 4)
    text = "<bos><|turn>user\n<|image|>fox?<turn|>\n<|turn>model\n"
    prompts = [{"prompt": text}, {"prompt_token_ids": case["prompt_token_ids"]}]
    image = {"multi_modal_data": {"image": random_image()}}

    results = engine("small").generate([prompt | image for prompt in prompts], greedy(4))

    assert [result.outputs[0].token_ids for result in results] == [case["output_token_ids"]] * 2


def test_a_placeholder_in_text_has_the_pad_tokens_embeddings(engine, reference):
    prompt = "<bos>the <|audio|> dog"
    ids = reference.processor.tokenizer.encode(prompt, return_tensors="pt")
    expected = reference.logprobs({"input_ids": ids})[0].max(-1)

    [result] = engine("small").generate(prompt, greedy(1, logprobs=0))

    assert logprobs_of(result.outputs[0]) == pytest.approx([float(expected.values)], abs=2e-4)


def test_the_per_layer_table_is_not_widened():
    with patch.object(decoder, "Embedding", wraps=decoder.Embedding) as embedding:
        BoundPlugin(DATA / "small").build_model()

    assert [call.args[0].dtype for call in embedding.call_args_list] == [torch.bfloat16]


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        pytest.param(
            "small", {"tie_word_embeddings": False, "text": {"attention_bias": True}}, id="own head"
        ),
        pytest.param(
            "experts",
            {"text": {"hidden_size_per_layer_input": 6, "num_kv_shared_layers": 2}},
            id="everything at once",
        ),
        pytest.param(
            "dense",
            {
                "text": {"head_dim": 256, "global_head_dim": 512, "rope_parameters": None},
                "vision": {"head_dim": 72, "patch_size": 16},
            },
            id="published heads",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "dense",
            {
                "text": {
                    "global_head_dim": 8,
                    "attention_k_eq_v": False,
                    "layer_types": [FULL, SLIDING, SLIDING],
                },
                "vision": {"num_key_value_heads": 1, "pooling_kernel_size": 2},
            },
            id="equal heads, pools of 2",
        ),
    ],
)
def test_other_shapes_as_transformers_saves_them(tmp_path, variant, changes):
    folder = write_checkpoint(tmp_path, variant, **changes)

    assert_equal(
        LLM(folder, dtype="float32"), [TransformersReference(folder).case("two", TWO_IMAGES, 3)]
    )


def test_infinite_clipping_bounds_are_not_taken_for_damage(tmp_path, caplog):
    file = write_checkpoint(tmp_path, "small") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for name in [name for name in tensors if name.endswith(("_min", "_max"))]:
        tensors[name] *= torch.inf
    save_file(tensors, file, {"format": "pt"})
    case = TransformersReference(tmp_path).case("two", TWO_IMAGES, 2)

    assert_equal(LLM(tmp_path, dtype="float32"), [case])
    assert "infinite values" not in caplog.text


def test_the_outer_config_ties_the_head(tmp_path):
    folder = write_checkpoint(tmp_path, "dense", text={"tie_word_embeddings": False})
    assert "lm_head.weight" not in load_file(folder / "model.safetensors")
    case = TransformersReference(folder).case("text", [message("user", "the lazy dog")], 2)

    assert_equal(LLM(folder, dtype="float32"), [case])


def test_a_text_model_alone(tmp_path):
    size = len(write_tokenizer(tmp_path, large=False))
    config = transformers.Gemma4TextConfig(**text_config(size, **VARIANTS["small"]["text"]))
    save(transformers.Gemma4ForCausalLM(config), tmp_path)
    case = TransformersReference(tmp_path).case("text", [message("user", "the lazy dog " * 6)], 4)

    assert_equal(LLM(tmp_path, dtype="float32"), [case])


class UnifiedReference(TransformersReference):
    """transformers' 12B, with the masks that its `create_masks_for_generate` gives.

    Those are Google's. Its `forward` alone would also let the full layers attend both ways.
    """

    def inputs(self, prompt, images=()):
        inputs = super().inputs(prompt, images)
        # Its own image processor needs torchvision. The other's patches are joined here instead.
        pixels, places = torch.zeros(2, 70, 3 * 12**2), torch.full((2, 70, 2), -1)
        names = ("pixel_values", "image_position_ids")
        if "pixel_values_videos" in inputs:
            names = ("pixel_values_videos", "video_position_ids")
        for n, (patches, at) in enumerate(zip(*map(inputs.get, names), strict=True)):
            columns, rows = ((at.max(0).values + 1) // 3).tolist()
            grid = patches[: rows * columns * 9].view(rows, 3, columns, 3, 4, 4, 3)
            pixels[n, : rows * columns] = grid.permute(0, 2, 1, 4, 3, 5, 6).flatten(2).flatten(0, 1)
            cells = [(column, row) for row in range(rows) for column in range(columns)]
            places[n, : rows * columns] = torch.tensor(cells)
        return inputs | dict(zip(names, (pixels, places), strict=True))

    def logprobs(self, inputs, answer=()):
        ids = torch.tensor([[*inputs["input_ids"][0].tolist(), *answer]])
        model, config = self.model, self.model.config
        kinds = (ids == config.image_token_id) + 2 * (ids == config.video_token_id)
        masks = model.create_masks_for_generate(
            model.config, torch.empty(*ids.shape, 0), None, None, None, kinds
        )
        with torch.inference_mode():
            grown = {"input_ids": ids, "attention_mask": masks, "mm_token_type_ids": kinds}
            return model(**inputs | grown, use_cache=False).logits[0, -1:].log_softmax(-1)


def test_12b_embeds_pixels_without_a_tower(tmp_path):
    folder = write_checkpoint(tmp_path, "dense", unified=True)
    assert "model.vision_embedder.pos_embedding" in load_file(folder / "model.safetensors")

    reference, video = UnifiedReference(folder), [message("user", random_video(num_frames=2), "?")]

    cases = [reference.case("two", TWO_IMAGES, 4), reference.case("video", video, 2)]

    assert_equal(LLM(folder, dtype="float32"), cases)


def test_12b_takes_an_adapter_with_transformers_names(tmp_path):
    folder = write_checkpoint(tmp_path / "base", "dense", unified=True)
    reference, tensors = UnifiedReference(folder), {}
    random = torch.Generator().manual_seed(0)
    for name, layer in reference.model.named_modules():
        if "embed_vision" in name and isinstance(layer, torch.nn.Linear):
            down = torch.randn(2, layer.in_features, generator=random)
            up = torch.randn(layer.out_features, 2, generator=random) / 20
            layer.weight.data += up @ down
            stem = f"base_model.model.{name}.lora_"
            tensors |= {f"{stem}A.weight": down, f"{stem}B.weight": up}
    assert len(tensors) == 4
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    config = {"r": 2, "lora_alpha": 2, "base_model_name_or_path": str(folder)}
    write_json(tmp_path / "adapter_config.json", config)

    assert_equal(LLM(tmp_path, dtype="float32"), [reference.case("two", TWO_IMAGES, 4)])


def test_audio_is_refused(engine):
    audio = {"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}

    with pytest.raises(InvalidRequest, match="input_audio"):
        engine("small").chat([{"role": "user", "content": [audio]}])
