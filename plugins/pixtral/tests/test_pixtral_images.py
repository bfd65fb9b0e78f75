"""Plans, pixels and encoded rows, in both formats."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from mmcore.plugin import ImageOptions, InvalidRequest
from mmcore.testing import (
    BoundPlugin,
    random_image,
)
from pixtral_checkpoints import (
    BREAK,
    DATA,
    END,
    IMG,
    both_formats,
    copied,
    edit,
    family,
)


@both_formats
def test_token_counts_equal_the_references(form):
    for row in json.loads((DATA / "token_counts.json").read_text()):
        plan = family(form).plan_image(row["width"], row["height"])
        assert len(plan.token_ids) == row[form], row


@both_formats
def test_features_fill_only_the_patch_positions(form):
    plan = family(form).plan_image(1024, 43 * 16)

    assert [plan.token_ids.count(token) for token in (IMG, BREAK, END)] == [2752, 42, 1]
    assert plan.feature_positions == [i for i, t in enumerate(plan.token_ids) if t == IMG]
    assert (plan.token_ids[64], plan.token_ids[-1]) == (BREAK, END)


@pytest.fixture(scope="module")
def layerless(tmp_path_factory):
    """Families and models whose towers have no layers, which do not change the rows."""
    built = {}
    for form, file, section in [
        ("native", "params.json", "vision_encoder"),
        ("hf", "config.json", "vision_config"),
    ]:
        folder = tmp_path_factory.mktemp(form)
        copied(folder, form)
        edit(folder / file, section, num_hidden_layers=0)
        bound = BoundPlugin(folder, load_format="dummy")
        built[form] = bound, bound.build_model()
    return built


edges = st.integers(1, 8000) | st.integers(1, 1100)


@both_formats
@settings(max_examples=20, derandomize=True, deadline=None)
@given(size=st.tuples(edges, edges), low=st.booleans())
@example(size=(1, 1), low=False)
@example(size=(640, 1), low=False)
@example(size=(1, 8000), low=False)
@example(size=(8000, 8000), low=False)
def test_planned_and_produced_rows_agree(layerless, form, size, low):
    bound, model = layerless[form]
    plan = bound.plan_image(*size, ImageOptions(low_detail=low))

    pieces = bound.cut_image(Image.new("RGB", size), plan)
    rows = bound.merge(model, plan, bound.encode(model, pieces))

    assert len(rows) == plan.pieces[0].rows == plan.token_ids.count(IMG)


@both_formats
@pytest.mark.parametrize("size", [None, {"longest_edge": 305}, {"width": 100, "height": 49}])
def test_no_image_costs_more_than_the_dummy(form, size):
    bound = BoundPlugin(DATA / form, mm_processor_kwargs=size and {"size": size})
    [dummy] = bound.dummy_images()
    sizes = [dummy.size, *np.random.default_rng(0).integers(1, 8001, (300, 2)).tolist()]

    pieces = [bound.plan_image(*size).pieces[0] for size in sizes]

    assert all(p.cost <= pieces[0].cost and p.rows <= pieces[0].rows for p in pieces)


@pytest.mark.parametrize("size", [(1, 1), (23, 17), (3000, 5), (1100, 1301), (32, 50)])
def test_native_pixels_equal_torchs_bicubic_on_floats(size):
    noise = np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8)
    plan = family("native").plan_image(*size)
    plan = replace(plan, layout=(plan.layout[0] + 16, plan.layout[1]))  # not the device's size

    [ours] = family("native").cut_image(Image.fromarray(noise), plan)

    source = torch.tensor(noise).double().permute(2, 0, 1)[None]
    expected = torch.nn.functional.interpolate(source, ours.shape[:2], mode="bicubic")
    np.testing.assert_allclose(ours, expected[0].permute(1, 2, 0), atol=0.05)


@pytest.mark.parametrize(
    ("size", "dtype"),
    [((23, 17), np.uint8), ((3000, 5), np.uint8), ((1100, 1301), np.uint8), ((2600, 300), "f4")],
)
def test_native_pixels_travel_as_bytes_unless_floats_are_smaller(layerless, size, dtype):
    (bound, model), image = layerless["native"], random_image(0, size)
    plan = bound.plan_image(*size)
    source = torch.tensor(np.array(image)).double().permute(2, 0, 1)[None]
    resized = torch.nn.functional.interpolate(source, plan.layout[::-1], mode="bicubic")

    [piece] = bound.cut_image(image, plan)

    assert piece.dtype == dtype and piece.nbytes <= 4 * resized.numel()
    expected = bound.encode(model, [resized[0].permute(1, 2, 0).float().contiguous().numpy()])
    torch.testing.assert_close(bound.encode(model, [piece]), expected, atol=0.02, rtol=0.02)


def test_images_packed_together_equal_each_alone():
    bound, sizes = family("hf"), [(48, 160), (16, 16), (112, 32)]
    model = bound.build_model()
    images = [np.array(random_image(seed, size)) for seed, size in enumerate(sizes)]

    for image, packed in zip(images, bound.encode(model, images), strict=True):
        torch.testing.assert_close(packed, bound.encode(model, [image])[0], atol=1e-4, rtol=0)


def test_low_detail_and_size_lower_the_bounds():
    def tokens(**options):
        return len(family("hf").plan_image(2048, 1024, ImageOptions(**options)).token_ids)

    assert tokens(low_detail=True) == 8 * 17
    assert tokens(settings={"size": {"longest_edge": 512}}) == 16 * 33
    assert tokens(low_detail=True, settings={"size": {"longest_edge": 64}}) == 2 * 5


@pytest.mark.parametrize(
    "size", [None, 512, {}, {"width": 5}, *({"longest_edge": n} for n in (0, -1, 1.5, True, 1025))]
)
def test_a_bad_size_is_refused(size):
    with pytest.raises(InvalidRequest, match="longest_edge"):
        family("hf").plan_image(100, 100, ImageOptions(settings={"size": size}))
