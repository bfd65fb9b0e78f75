"""Every family passes every check."""

import pytest

from mmcore.testing import check_plugin
from support.gpu_goldens import FAMILIES, PLUGINS, STORED

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_passes_the_kit(family, vision_model, capsys):
    folder = (PLUGINS / STORED[family]).parent if family in STORED else vision_model

    assert set(check_plugin(folder).values()) == {"passed"}
    assert "skipped" not in capsys.readouterr().out  # nor any golden case


def test_a_text_model_passes_all_but_the_checks_of_images(text_model):
    results = check_plugin(text_model)

    skipped = [check for check, status in results.items() if status != "passed"]
    assert skipped == ["rows", "profile", "cut", "encoder", "merge"]
