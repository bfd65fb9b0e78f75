"""Plans, crops and merged rows, against published figures and the published recipe."""

import json

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file

from mmcore.plugin import ImageOptions, InvalidRequest
from mmcore.testing import (
    BoundPlugin,
    greedy,
    message,
    random_image,
)
from phi3v_checkpoints import (
    DATA,
    PHI_3,
    PLACEHOLDER,
    TINY,
    variant,
)
from phi3v_reference import reference_views


def planned(family, size, **settings):
    return family.plan_image(*size, ImageOptions(settings=settings))


@pytest.mark.parametrize("num_crops", [16, 4])
def test_token_counts_are_the_published_processors(tmp_path, family, num_crops):
    configured = BoundPlugin(variant(tmp_path, num_crops, **PHI_3))
    for row in json.loads((DATA / "token_counts.json").read_text()):
        size, expected = (row["width"], row["height"]), row[f"crops{num_crops}"]
        assert len(planned(configured, size).token_ids) == expected, size
        assert len(planned(family, size, num_crops=num_crops).token_ids) == expected, size


@settings(max_examples=25, derandomize=True, deadline=None)
@given(size=st.tuples(st.integers(8, 900), st.integers(8, 900)), num_crops=st.integers(1, 16))
def test_pixels_follow_the_published_recipe(family, size, num_crops):
    noise = np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8)
    image = Image.fromarray(noise)

    *crops, overview = family.cut_image(image, planned(family, size, num_crops=num_crops))

    whole, shrunk = (view.permute(1, 2, 0) for view in reference_views(image, num_crops))
    assert all(crop.dtype == np.uint8 for crop in crops)
    cells = [cell for strip in whole.split(336) for cell in strip.split(336, dim=1)]
    assert np.array_equal(np.stack(crops), torch.stack(cells).numpy())
    assert np.abs(overview - shrunk.numpy()).max() < 1e-3


@pytest.fixture(scope="module")
def on_meta(family):
    stored = load_file(TINY / "model.safetensors")
    return family.build_on_meta({name: tensor.shape for name, tensor in stored.items()})


EDGES = st.integers(1, 8000) | st.integers(1, 40)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(size=st.tuples(EDGES, EDGES), num_crops=st.sampled_from([1, 4, 7, 16]))
@example((1, 1), 16)
@example((640, 1), 1)
@example((1, 8000), 16)
@example((8000, 1), 4)
@example((8000, 8000), 16)
def test_planned_and_produced_rows_agree_at_any_size(family, on_meta, size, num_crops):
    plan = planned(family, size, num_crops=num_crops)

    pieces = family.cut_image(Image.new("RGB", size), plan)

    assert {piece.shape for piece in pieces} == {(336, 336, 3)}
    encoded = [torch.empty(144, 96, dtype=torch.bfloat16, device="meta") for _ in pieces]
    assert len(family.merge(on_meta, plan, encoded)) == len(plan.token_ids)


@pytest.mark.parametrize(
    ("configured", "flag", "tokens"), [(16, None, 2653), (4, None, 781), (4, 7, 1249)]
)
def test_no_image_costs_more_than_the_dummy(tmp_path, configured, flag, tokens):
    settings = flag and {"num_crops": flag}
    family = BoundPlugin(variant(tmp_path, configured), mm_processor_kwargs=settings)
    [dummy] = family.dummy_images()
    worst, edges = planned(family, dummy.size), [*range(1, 30), *range(30, 8001, 331)]

    plans = [planned(family, (width, height)) for width in edges for height in edges]

    assert len(worst.token_ids) == tokens == max(len(plan.token_ids) for plan in plans)
    assert len(worst.pieces) == max(len(plan.pieces) for plan in plans)
    assert {piece for plan in plans for piece in plan.pieces} == set(worst.pieces)


@pytest.mark.parametrize("size", [(1, 1), (640, 1), (1, 8000), (900, 700)])
def test_low_detail_is_one_crop_and_the_overview(phi, size):
    [result] = phi.chat([message("user", random_image(size=size), detail="low")], greedy(2))

    assert result.prompt_token_ids.count(PLACEHOLDER) == 2 * 144 + 1 + 2 * 12
    assert len(result.outputs[0].token_ids) == 2


@pytest.mark.parametrize("value", [0, -1, 257, 4.0, "4", True, None, [4]])
def test_a_bad_num_crops_is_refused(family, value):
    with pytest.raises(InvalidRequest, match="num_crops must be"):
        planned(family, (50, 50), num_crops=value)


def test_the_placeholder_is_an_embedding_row_whatever_the_tokenizer(tmp_path):
    family = BoundPlugin(variant(tmp_path, vocab_size=PLACEHOLDER))

    assert max(planned(family, (50, 50)).token_ids) < PLACEHOLDER
