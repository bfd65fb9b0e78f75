"""A plugin that differs from transformers fails, and the part that is at fault is named."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

from mmcore.family import Family, discovery
from mmcore.layers import Decoder
from mmcore.plugin import TextConfig
from mmcore.testing import TransformersReference, transformers_processor
from support.checkpoints import write_text_model
from support.gpu_goldens import PLUGINS
from support.scaffolded import checked_here

GEMMA = PLUGINS / "gemma3/tests/data/tiny"
QWEN = PLUGINS / "qwen3_vl/tests/data/tiny"
LLAVA = PLUGINS / "llava_next/tests/data"
MINISTRAL = PLUGINS / "pixtral/tests/data/ministral3"

DECODER, ENCODER = "mmcore_build_model (its decoder)", "mmcore_build_model (its encoder)"
ATTENTION = "mmcore_build_model (how its decoder attends to image tokens)"


def verdict_on(folder, **settings):
    return checked_here(str(folder), "reference", **settings)["reference"]


def assert_blames(folder, hook, *patterns):
    verdict = verdict_on(folder)
    assert verdict.status == "failed", verdict.text
    assert verdict.text.startswith(f"{hook}: "), verdict.text
    for pattern in patterns:
        assert re.search(pattern, verdict.text), verdict.text


def copy_of(folder, tmp_path, *left_out, edit=None):
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns(*left_out))
    if edit:
        config = json.loads((copy / "config.json").read_text())
        edit(config)
        (copy / "config.json").write_text(json.dumps(config))
    return copy


@pytest.fixture
def claiming(monkeypatch):
    """Changes fields of the claim, and of the config that the decoder is built from."""

    def change(claim=(), **fields):
        find, build = discovery.find_claim, Decoder.__init__

        def find_claim(*given, **named):
            hooks, found = find(*given, **named)
            return hooks, replace(found, decoder=replace(found.decoder, **fields), **dict(claim))

        def built(self, weights, head, config, *others, **named):
            build(self, weights, head, replace(config, **fields), *others, **named)

        monkeypatch.setattr(discovery, "find_claim", find_claim)
        monkeypatch.setattr(Decoder, "__init__", built)

    return change


@pytest.fixture
def spoiling(monkeypatch):
    """Passes what a hook returns through a function."""

    def change(method, function):
        right = getattr(Family, method)
        monkeypatch.setattr(Family, method, lambda *given: function(right(*given)))

    return change


@pytest.fixture
def qwen(claiming):
    claiming({"reference": "Qwen3VLForConditionalGeneration"})
    return QWEN


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windowed")
    return write_text_model(folder, "Mistral", sliding_window=1024, max_position_embeddings=4096)


@pytest.fixture
def late_scale(tmp_path):
    def edit(config):
        rope = config["text_config"]["rope_parameters"]
        rope |= {"original_max_position_embeddings": 512, "factor": 4.0}

    return copy_of(MINISTRAL, tmp_path, "golden.json", edit=edit)


def test_a_right_plugin_passes_and_the_length_is_named(windowed):
    verdict = verdict_on(windowed)

    assert verdict.status == "passed", verdict.text
    assert "1552 tokens go past sliding_window = 1024" in verdict.text


def test_an_ignored_window_of_1024_fails(windowed, claiming):
    claiming(sliding_window=None)

    assert_blames(windowed, DECODER, r"only from position 102\d on, .* sliding_window = 1024")


def test_a_query_scale_that_starts_at_512_must_not_be_left_out(late_scale, claiming):
    assert verdict_on(late_scale).status == "passed"

    claiming(query_growth=None)

    assert_blames(late_scale, DECODER, "position 512 on, .* original_max_position_embeddings = 512")


def test_a_length_beyond_the_context_is_said_to_be_missed(windowed, claiming):
    claiming(sliding_window=None)

    verdict = verdict_on(windowed, max_model_len=512)

    assert "did not go past sliding_window = 1024, because the context is 512" in verdict.text


def test_a_length_that_only_the_class_knows_counts(tmp_path):
    def edit(config):
        del config["text_config"]["sliding_window"]

    assert "sliding_window = 4096" in verdict_on(copy_of(GEMMA, tmp_path, edit=edit)).text


def test_causal_attention_in_a_two_way_model_is_the_decoders_fault(claiming):
    claiming(two_way_images=False)

    assert_blames(GEMMA, ATTENTION, "layer 0 attends both ways, and the plugin's is causal")


def test_norms_without_their_offset_are_the_decoders_fault(claiming):
    claiming(norm_offset=0.0)

    assert_blames(GEMMA, DECODER, r"norms multiply by 1 \+ w, but norm_offset is 0", "is layer 0")


def test_unscaled_embeddings_are_named(claiming):
    claiming(embedding_scale=1.0)

    assert_blames(GEMMA, DECODER, "the reference's are 6.93 times as large")  # the root of 48


def test_llamas_defaults_for_a_sparse_config_are_named(claiming):
    llama = TextConfig.from_transformers(
        json.loads((GEMMA / "config.json").read_text())["text_config"]
    )
    claiming(activation=llama.activation)

    assert_blames(GEMMA, DECODER, "defaults of Gemma3TextConfig", "activation is 'silu', not 'gelu")


def test_wrongly_numbered_image_tokens_are_the_plans_fault(qwen, spoiling):
    spoiling("plan_image", lambda plan: replace(plan, rope_offsets=()))

    assert_blames(qwen, "mmcore_plan_image (how it numbers image tokens)", "rope_offsets put token")


def test_wrong_rotary_axes_are_the_decoders_fault(qwen, claiming):
    claiming(rope_axes=[0] * 8)

    assert_blames(qwen, ATTENTION, "rope_axes")


@pytest.mark.parametrize("family", ["gemma", "qwen"])
def test_a_mirrored_image_is_the_cuts_fault(family, request, spoiling):
    spoiling("cut_image", lambda pieces: [np.ascontiguousarray(p[:, ::-1]) for p in pieces])

    assert_blames(
        GEMMA if family == "gemma" else request.getfixturevalue(family), "mmcore_cut_image"
    )


def test_a_wrong_normalisation_is_the_encoders_fault(vision_model, monkeypatch):
    from mmcore_smolvlm import model

    right = model.normalise
    monkeypatch.setattr(model, "normalise", lambda x, mean, std: right(x, mean, [0.5, 0.5, 0.48]))

    assert_blames(vision_model, ENCODER, "have the reference's pixels")


@pytest.mark.parametrize("fault", [lambda rows: rows.flip(0), lambda rows: rows * 1.1])
@pytest.mark.parametrize("folder", [GEMMA, MINISTRAL], ids=["gemma", "ministral"])
def test_reordered_or_scaled_rows_are_the_merges_fault(folder, fault, spoiling):
    spoiling("merge", fault)

    assert_blames(folder, "mmcore_merge")


def test_a_processor_that_has_a_part_for_video_runs_without_it(qwen):
    assert re.match("9 prompts and answers equal those of transformers'", verdict_on(qwen).text)


@pytest.mark.slow
def test_a_checkpoint_without_a_processor_config_passes(tmp_path):
    verdict = verdict_on(copy_of(LLAVA, tmp_path, "processor_config.json", "golden.json"))

    assert verdict.text.startswith("7 prompts and answers equal those of transformers'")


def test_without_a_processor_the_answers_are_still_compared(qwen, monkeypatch):
    monkeypatch.setattr(transformers_processor, "load_processor", lambda *_: 1 / 0)

    verdict = verdict_on(qwen)

    assert verdict.status == "passed" and "ids were not compared" in verdict.text


def test_without_a_processor_a_miscount_is_still_the_plugins_fault(monkeypatch, spoiling):
    def longer(plan):
        return replace(plan, token_ids=[*plan.token_ids, plan.token_ids[plan.feature_positions[0]]])

    monkeypatch.setattr(transformers_processor, "load_processor", lambda *_: 1 / 0)
    spoiling("plan_image", longer)

    assert_blames(GEMMA, "mmcore_plan_image", "do not match")


def test_a_late_fault_at_no_stated_length_is_not_put_down_to_images(qwen, monkeypatch):
    right = Decoder.forward

    def forward(self, hidden, batch):
        return right(self, hidden + (batch.positions >= 60)[:, None] * hidden.roll(1, 1), batch)

    monkeypatch.setattr(Decoder, "forward", forward)

    assert_blames(qwen, DECODER, "from position 60 on")


def test_a_reference_that_fails_only_on_the_long_text_says_so(windowed, monkeypatch):
    right = TransformersReference.logprobs

    def logprobs(self, inputs, *others):
        if inputs["input_ids"].shape[1] > 1000:
            raise MemoryError
        return right(self, inputs, *others)

    monkeypatch.setattr(TransformersReference, "logprobs", logprobs)

    text = verdict_on(windowed).text

    assert "did not go past sliding_window = 1024" in text and "MemoryError" in text


def test_a_reference_that_cannot_run_is_no_fault_of_the_plugin(tmp_path, monkeypatch):
    monkeypatch.setattr(TransformersReference, "logprobs", lambda *_: 1 / 0)

    verdict = verdict_on(copy_of(GEMMA, tmp_path, "golden.json"))

    assert verdict.status == "skipped"
    assert re.match("the reference cannot run.*ZeroDivisionError", verdict.text)


def test_a_golden_file_stands_in_for_a_reference_that_cannot_run(claiming):
    claiming({"reference": "NoSuchModel"})

    verdict = verdict_on(GEMMA)

    assert verdict.status == "passed"
    assert re.search("in golden.json.*\n.*stands in.*has no class NoSuchModel", verdict.text)

    claiming(sliding_window=None, by_layer=())
    assert_blames(GEMMA, DECODER, "the first case that goes past sliding_window = 12")


def test_a_golden_file_does_not_acquit_the_decoder_when_only_images_fail(claiming):
    claiming({"reference": "golden.json"}, two_way_images=False)

    assert_blames(GEMMA, f"mmcore_cut_image, {ENCODER}, mmcore_merge or {DECODER}", "cannot tell")


def test_a_golden_file_says_which_lengths_its_cases_miss(windowed, tmp_path, claiming):
    folder = copy_of(windowed, tmp_path)
    case = TransformersReference(folder).case("short", [{"role": "user", "content": "a fox"}])
    (folder / "golden.json").write_text(json.dumps([case]))
    claiming({"reference": "golden.json"})

    text = verdict_on(folder).text

    assert "did not go past sliding_window = 1024, because its longest case has" in text
