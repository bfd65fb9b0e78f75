"""Plans, tiles and merged rows, against transformers' processor and model."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from transformers.models.llava_next.modeling_llava_next import image_size_to_num_patches

from llava_next_checkpoints import TINY, update
from mmcore.plugin import ImageOptions, InvalidRequest
from mmcore.testing import (
    BoundPlugin,
    greedy,
    message,
    random_image,
)

ROUNDING = [(161, 184), (171, 152), (198, 176), (333, 296), (369, 328), (488, 183), (2560, 1669)]
SLIVERS = [(1, 1), (640, 1), (1, 640), (8000, 1), (1, 8000)]
EDGES = st.integers(1, 8000) | st.integers(1, 700)


def test_token_counts_equal_the_published_processors(family):
    for width, height, count in json.loads((TINY / "token_counts.json").read_text()):
        assert len(family.plan_image(width, height).token_ids) == count


def assert_rows_equal_transformers(family, reference, width, height):
    """Every patch of every tile has a value of its own, so a misplaced one shows."""
    plan = family.plan_image(width, height)
    count = image_size_to_num_patches((height, width), reference.config.image_grid_pinpoints, 336)
    tiles = torch.arange(count * 576.0).view(count, 576, 1).repeat(1, 1, 256)
    model = SimpleNamespace(newline=-torch.ones(256), decoder=SimpleNamespace(width=256))
    [expected], _ = reference.model.pack_image_features(
        [tiles], [(height, width)], "default", model.newline
    )

    assert len(plan.token_ids) == len(expected)
    assert torch.equal(family.merge(model, plan, tiles[: len(plan.pieces)].unbind()), expected)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(width=EDGES, height=EDGES)
@example(width=8000, height=8000)
def test_planned_and_merged_rows_equal_transformers_at_any_size(family, reference, width, height):
    assert_rows_equal_transformers(family, reference, width, height)


@pytest.mark.parametrize("size", ROUNDING + SLIVERS)
def test_sizes_that_round_badly_agree_both_ways_round(family, reference, size):
    assert_rows_equal_transformers(family, reference, *size)
    assert_rows_equal_transformers(family, reference, *reversed(size))


@pytest.mark.parametrize("size", [*ROUNDING, *(s[::-1] for s in ROUNDING), (1100, 90), (47, 999)])
def test_tokens_and_tiles_equal_the_processors(family, processor, size):
    image, plan = random_image(size=size), family.plan_image(*size)
    expected = processor(
        text="<image>", images=[image], do_rescale=False, do_normalize=False, return_tensors="np"
    )

    assert list(plan.token_ids) == expected["input_ids"][0, 1:].tolist()
    tiles = np.stack(family.cut_image(image, plan))
    assert tiles.dtype == np.uint8
    assert np.array_equal(tiles.transpose(0, 3, 1, 2), expected["pixel_values"][0])


@settings(max_examples=20, derandomize=True, deadline=None)
@given(width=EDGES, height=EDGES)
@example(width=8000, height=8000)
def test_any_size_is_cut_into_the_planned_tiles(family, width, height):
    plan = family.plan_image(width, height)

    tiles = family.cut_image(Image.new("RGB", (width, height)), plan)

    assert [tile.shape for tile in tiles] == [(336, 336, 3)] * len(plan.pieces)


@pytest.mark.parametrize("size", SLIVERS)
def test_slivers_are_answered(tiny, size):
    assert (
        len(
            tiny.chat([message("user", random_image(size=size))], greedy(2))[0].outputs[0].token_ids
        )
        == 2
    )


@pytest.mark.parametrize("grids", [[(1, 2), (2, 1), (2, 2), (3, 1)], [(5, 5), (1, 26), (25, 1)]])
def test_no_image_costs_more_than_the_dummies(folder, grids):
    for file in ("config.json", "preprocessor_config.json"):
        update(folder / file, image_grid_pinpoints=[[336 * n for n in grid] for grid in grids])
    family = BoundPlugin(folder)

    def most(sizes):
        plans = [family.plan_image(*size) for size in sizes]
        return max(len(p.token_ids) for p in plans), max(len(p.pieces) for p in plans)

    edges = [1, 50, *range(168, 9000, 504), 336, 8400, 8736]
    everything = most((width, height) for width in edges for height in edges)
    assert most(image.size for image in family.dummy_images()) == everything


def test_processor_settings_are_refused(family):
    with pytest.raises(InvalidRequest, match="image_grid_pinpoints"):
        family.plan_image(336, 336, ImageOptions(settings={"image_grid_pinpoints": [[336, 336]]}))
