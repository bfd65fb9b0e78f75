"""Every family passes every check."""

import shutil
from pathlib import Path

import pytest

from mmcore.testing import check_plugin
from support.families import IMAGES
from support.gpu_goldens import FAMILIES, PLUGINS, STORED

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_passes_the_kit(family, request, tmp_path):
    if family in STORED:
        folder = shutil.copytree(Path(PLUGINS, STORED[family]).parent, tmp_path / family)
        shutil.copytree(IMAGES, folder / "images")
    else:
        folder = request.getfixturevalue("vision_model")

    assert set(check_plugin(folder).values()) == {"passed"}


def test_a_text_model_passes_all_but_the_checks_of_images(text_model):
    results = check_plugin(text_model)

    skipped = [check for check, status in results.items() if status != "passed"]
    assert skipped == ["rows", "profile", "cut", "encoder", "merge"]
