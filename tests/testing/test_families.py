"""Every family passes every check. The default suite runs the quick ones."""

import re

import pytest

from mmcore.testing import BoundPlugin, check_plugin
from support.gpu_goldens import FAMILIES, PLUGINS, STORED, VARIED
from support.scaffolded import QUICK_CHECKS, checked_here

# Each tiny checkpoint that has a golden file, beside those in STORED.
VARIANTS = sorted(
    str(file.parent.relative_to(PLUGINS))
    for file in PLUGINS.glob("*/tests/data/*/golden.json")
    if str(file.relative_to(PLUGINS)) not in STORED.values()
)


def checkpoint_of(family, vision_model):
    return str((PLUGINS / STORED[family]).parent) if family in STORED else vision_model


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in VARIED])
def test_a_family_passes_the_quick_checks(family, vision_model):
    # Other default tests compare each family with its reference, capture its decode step and draft.
    left_out = {"graphs", "drafted", "reference"}
    if family == "mllama":  # whose every piece is four whole tiles, which take a CPU seconds
        left_out.add("encoder")
    checks = [check for check in QUICK_CHECKS if check not in left_out]

    verdicts = checked_here(checkpoint_of(family, vision_model), *checks)

    assert [str(one) for one in verdicts.values() if one.status != "passed"] == []


def test_a_text_model_passes_the_quick_checks_that_need_no_image(text_model):
    verdicts = checked_here(text_model, *QUICK_CHECKS)

    others = {check: one.status for check, one in verdicts.items() if one.status != "passed"}
    assert others == dict.fromkeys(["cut", "encoder", "merge"], "skipped")


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_passes_the_kit(family, vision_model, capsys):
    folder = checkpoint_of(family, vision_model)

    assert set(check_plugin(folder).values()) == {"passed"}
    # Nor is any golden case skipped.
    assert not re.search("skipped|cannot run", capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_passes_the_kit_past_every_length(variant, capsys):
    results = check_plugin(PLUGINS / variant)

    skipped = [check for check, status in results.items() if status != "passed"]
    takes_images = BoundPlugin(PLUGINS / variant).claim.image_marker
    assert skipped == ([] if takes_images else ["rows", "profile", "cut", "encoder", "merge"])
    assert not re.search("did not go past|cannot run", capsys.readouterr().out)


@pytest.mark.slow
def test_a_text_model_passes_all_but_the_checks_of_images(text_model):
    results = check_plugin(text_model)

    skipped = [check for check, status in results.items() if status != "passed"]
    assert skipped == ["rows", "profile", "cut", "encoder", "merge"]
