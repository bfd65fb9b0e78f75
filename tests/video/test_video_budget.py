"""Fitting a video, with a family that shares its pixels among the frames and rounds their count."""

from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from mmcore.family.video_budget import MOST_FRAMES, VideoRoom, fit_video
from mmcore.plugin import FrameGroup, ImagePlan, PiecePlan, VideoInfo, VideoOptions, VideoPlan

STAMP = 3  # tokens


def sample_frames(video, options):
    count = min(max(4, options.num_frames or video.frames), video.frames)
    return [index * video.frames // count for index in range(count)]


def plan_video(video, frames, options):
    rows = options.scaled(max(2, min(50, 600 // len(frames))))
    plan = ImagePlan(
        token_ids=[0] * (STAMP + rows),
        feature_positions=range(STAMP, STAMP + rows),
        pieces=[PiecePlan(4 * rows, rows)],
    )
    return VideoPlan(groups=[FrameGroup([frame], plan) for frame in frames], before="ab")


FAMILY = SimpleNamespace(
    sample_frames=sample_frames, plan_video=plan_video, tokenizer=SimpleNamespace(encode=list)
)


def fitted(frames, tokens, piece_cost=200, chosen=None):
    video = VideoInfo(width=9, height=9, frames=frames, fps=1)
    return fit_video(FAMILY, video, chosen, VideoOptions(), VideoRoom(tokens, piece_cost, 99))


@given(st.integers(1, 200), st.integers(6, 1500), st.integers(4, 200), st.booleans())
def test_a_video_fits_whatever_room_it_has(frames, tokens, piece_cost, is_chosen):
    layout = fitted(frames, tokens, piece_cost, range(frames) if is_chosen else None)

    plans = [group.plan for group in layout.plan.groups]
    assert layout.tokens == 2 + sum(len(plan.token_ids) for plan in plans) <= tokens
    assert all(plan.pieces[0].cost <= piece_cost for plan in plans)
    assert layout.wanted == frames and list(layout.frames) == sorted({*layout.frames})


def test_the_frames_that_are_left_keep_their_size():
    layout = fitted(60, tokens=2 + 30 * (STAMP + 10))

    assert [group.plan.pieces[0].rows for group in layout.plan.groups] == [10] * 30


def test_no_context_takes_more_than_the_most_frames():
    assert len(fitted(10 * MOST_FRAMES, tokens=10**9).frames) == MOST_FRAMES
