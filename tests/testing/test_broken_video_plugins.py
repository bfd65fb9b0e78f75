"""Qwen2.5-VL's plugin with one deliberate fault in its video fails a check, which says where."""

import re
from dataclasses import replace
from itertools import count

import pytest

from mmcore.plugin import AreaVideoLayout, FrameGroup, PiecePlan
from mmcore.testing import counts
from mmcore_qwen2_vl import videos
from support.gpu_goldens import PLUGINS
from support.scaffolded import checked_here

FOLDER = str(PLUGINS / "qwen2_vl/tests/data/tiny")
HOOKS = {"sample": videos, "plan": videos, "cut": AreaVideoLayout}
CALLS = count()


def each_group(**changes):
    def changed(plan, *arguments):
        groups = [FrameGroup(one.frames, replace(one.plan, **changes)) for one in plan.groups]
        return replace(plan, groups=groups)

    return changed


# The check, the function, what becomes of its result, and what the failure must say.
FAULTS = {
    "a frame past the end": (
        *("rows", "sample", lambda frames, config, video, options: [*frames, video.frames]),
        "mmcore_sample_frames.*not frames of the video",
    ),
    "fps is ignored": (
        *("rows", "sample", lambda frames, config, video, options: [0] if options.fps else frames),
        "mmcore_sample_frames: takes no fewer frames.*fps=0.05",
    ),
    "a frame is dropped": (
        *("rows", "plan", lambda plan, *_: replace(plan, groups=plan.groups[:3])),
        "mmcore_plan_video: puts frame 6 in no group",
    ),
    "a piece of another size": (
        *("rows", "cut", lambda pieces, *_: [pieces[0][:, :16, :16]]),
        "mmcore_cut_frames.*encoded as 1",
    ),
    "a piece that no scale makes small": (
        *("profile", "plan", each_group(pieces=[PiecePlan(cost=10**6, rows=1)])),
        "mmcore_plan_video or mmcore_dummy_images: a piece has 1000000 patches",
    ),
    "one frame stands for its group": (
        *("cut", "cut", lambda pieces, *_: [pieces[0][[0, 0]]]),
        "mmcore_cut_frames: its pieces do not depend on frame 1",
    ),
    "a plan that varies": (
        *("cut", "plan", lambda plan, *_: replace(plan, before=str(next(CALLS)))),
        "planned the same video in two ways",
    ),
    "other frames than the processor's": (
        *("reference", "sample", lambda frames, *_: [max(n - 1, 0) for n in frames]),
        "mmcore_sample_frames: takes the frames",
    ),
    "a timestamp that the processor does not write": (
        *("reference", "plan", lambda plan, *_: replace(plan, before="0:00")),
        "mmcore_plan_video.*the prompt has",
    ),
    "groups that are numbered as images are": (
        *("reference", "plan", each_group(rope_length=None)),
        r"mmcore_plan_video \(its positions\).*though images are right",
    ),
}


@pytest.fixture(autouse=True)
def few_images(monkeypatch):
    """The sweep of thousands of images takes seconds, and has tests of its own."""
    monkeypatch.setattr(counts, "sweep", lambda configs: [])
    monkeypatch.setattr(counts, "landmarks", list)
    monkeypatch.setattr(counts, "_around", lambda dummies: [])


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails_its_check(fault, monkeypatch):
    check, name, change, pattern = FAULTS[fault]
    right = getattr(HOOKS[name], name)
    monkeypatch.setattr(HOOKS[name], name, lambda *given: change(right(*given), *given))

    verdict = checked_here(FOLDER, check)[check]

    assert verdict.status == "failed", verdict.text
    assert re.search(pattern, verdict.text, re.DOTALL), verdict.text


def test_without_a_fault_those_checks_pass():
    verdicts = checked_here(FOLDER, "rows", "profile", "cut", "reference")

    assert {verdict.status for verdict in verdicts.values()} == {"passed"}
    assert "videos planned" in verdicts["rows"].text
    assert "not compared" not in verdicts["reference"].text
