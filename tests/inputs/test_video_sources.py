"""Every form in which a caller may hold a video gives the same frames."""

import io
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from transformers.video_utils import VideoMetadata

from mmcore.errors import InvalidRequest
from mmcore.inputs.documents import HashedFile
from mmcore.inputs.video import VideoLimits, split_videos, video_source
from support.clips import by_mmcore, opened

FRAMES = np.random.default_rng(0).integers(0, 256, (4, 6, 8, 3), np.uint8)
TENSOR = torch.from_numpy(FRAMES).permute(0, 3, 1, 2)
IMAGES = [Image.fromarray(frame) for frame in FRAMES]


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def animation(kind, delays, **options):
    greys = [Image.new("RGB", (8, 6), (50 * index,) * 3) for index in range(len(delays))]
    return saved(greys[0], kind, save_all=True, append_images=greys[1:], duration=delays, **options)


FILES = [saved(image) for image in IMAGES]
FORMS = {
    "array": FRAMES,
    "channels first": TENSOR.numpy(),
    "tensor": TENSOR,
    "float tensor": TENSOR.float().requires_grad_(),
    "bfloat16": TENSOR.bfloat16(),
    "overshoot": np.where(FRAMES == 255, 270.0, np.where(FRAMES == 0, -9.0, FRAMES - 0.3)),
    "zero to one": FRAMES / 255,
    "images": IMAGES,
    "arrays": list(FRAMES),
    "tensors": tuple(TENSOR),
    "files": FILES,
    "no metadata": (FRAMES, None),
    "metadata": (TENSOR, {"fps": 2.0}),
    "wrapped": SimpleNamespace(media=(FRAMES, {})),
}


@pytest.mark.parametrize("value", FORMS.values(), ids=FORMS)
def test_forms(value):
    [one] = split_videos(value)

    assert np.array_equal(by_mmcore(pickle.loads(pickle.dumps(video_source(one, 1)))), FRAMES)
    assert len(split_videos([value] * 2)) == 2


def test_several_videos():
    gif = animation("GIF", [100, 100])

    assert split_videos([]) == []
    assert len(split_videos(np.stack([FRAMES] * 3))) == 3
    assert split_videos([gif, gif]) == [gif, gif]
    assert split_videos(["a.mp4", b"\0\0\0 ftypisom"]) == ["a.mp4", b"\0\0\0 ftypisom"]


def test_files_are_left_for_an_image_worker_to_parse():
    assert isinstance(video_source([b"not", b"images"], 1), HashedFile)


SAMPLED = {"fps": 30.0, "total_num_frames": 91, "frames_indices": [0, 30, 60, 90]}
WHOLE = {"fps": 2, "total_num_frames": 4, "frames_indices": [0, 1, 2, 3]}


@pytest.mark.parametrize(
    ("metadata", "frames", "fps", "chosen"),
    [
        (None, 4, None, None),
        ({"fps": 5}, 4, 5, None),
        ({"duration": 8.0, "fps": 0}, 4, 0.5, None),
        ({"fps": 5, "do_sample_frames": False}, 4, 5, (0, 1, 2, 3)),
        ({"fps": 30, "total_num_frames": 91}, 91, 30, (0, 30, 60, 90)),
        (SAMPLED, 91, 30, (0, 30, 60, 90)),
        (VideoMetadata(**SAMPLED), 91, 30, (0, 30, 60, 90)),
        (SAMPLED | {"frames_indices": torch.tensor([0, 1, 2, 90])}, 91, 30, (0, 1, 2, 90)),
        (WHOLE | {"total_num_frames": 4.0}, 4, 2, (0, 1, 2, 3)),
        (WHOLE | {"do_sample_frames": True}, 4, 2, None),
    ],
)
def test_metadata(metadata, frames, fps, chosen):
    with opened((FRAMES, metadata)) as video:
        assert (video.info.frames, video.info.fps, video.chosen) == (frames, fps or 24, chosen)
        assert video.timed == (fps is not None)


def test_sampled_frames_keep_their_numbers_in_the_original():
    assert np.array_equal(by_mmcore((FRAMES, SAMPLED), [30, 90, 90]), FRAMES[[1, 3, 3]])


def test_the_digest_follows_pixels_shape_and_metadata():
    changed = FRAMES.copy()
    changed[-1, -1, -1, -1] ^= 1
    values = [FRAMES, changed, FRAMES.reshape(4, 8, 6, 3), (FRAMES, SAMPLED), (FRAMES, WHOLE)]
    values += [IMAGES, IMAGES[::-1], FILES, (FILES, WHOLE)]

    assert len({video_source(value, 1).digest for value in values}) == len(values)
    assert video_source(TENSOR.float(), 1).digest == video_source(FRAMES, 2).digest


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"video_embeds": 1}, "Video 1 is a dict"),
        (FRAMES[0], r"shape \(6, 8, 3\)"),
        (FRAMES[:0], "no frames"),
        (np.zeros((2, 5, 5, 5)), r"shape \(5, 5, 5\)"),
        ([IMAGES[0], 7], "frame of video 1"),
        ([FILES[0], b"<html>"], "Frame 2 of video 1 is not an image"),
        ((FRAMES, {"fps": -1}), "fps=-1"),
        ((FRAMES, {"fps": "fast"}), "fps='fast'"),
        ((FRAMES, {"frames_indices": [0, 1]}), "4 frame numbers"),
        ((FRAMES, {"frames_indices": [3, 2, 1, 0]}), "ascending"),
    ],
)
def test_bad_values(value, message):
    with pytest.raises(InvalidRequest, match=message):
        by_mmcore(value)


def test_frames_are_held_to_the_limit_on_pixels():
    with pytest.raises(InvalidRequest, match="Frame 2 of video 1 has more than 50 pixels"):
        by_mmcore([IMAGES[0], IMAGES[1].resize((9, 9))], limits=VideoLimits(50, 1))


def test_frames_of_other_sizes_and_modes_become_like_the_first():
    clear = Image.new("RGBA", (3, 3))

    assert (by_mmcore([IMAGES[0], clear], background=(1, 2, 3))[1] == (1, 2, 3)).all()


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG"])
def test_an_animation_keeps_its_own_delays(kind):
    data = animation(kind, [500, 100, 100, 100], lossless=True)

    with opened(data) as video:
        assert (video.info.frames, video.info.fps) == (4, 5)
    assert by_mmcore(data)[:, 0, 0, 0].tolist() == [0, 0, 0, 100]


def test_a_gif_without_delays_plays_as_in_a_browser():
    with opened(animation("GIF", [0, 0, 0])) as video:
        assert (video.info.frames, video.info.fps) == (3, 10)


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG", "BMP"])
def test_a_still_image_is_a_video_of_one_frame(kind):
    assert np.array_equal(by_mmcore(saved(IMAGES[0], kind, lossless=True)), FRAMES[:1])
