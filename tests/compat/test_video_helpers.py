"""The helpers that vLLM's video scripts import."""

import numpy as np
import pytest
from mmcore.multimodal.utils import encode_video_base64, encode_video_url, fetch_video

from support.clips import by_ffmpeg, clip, opened
from support.videos import video_url


@pytest.mark.parametrize(
    ("settings", "count"),
    [(None, 32), ({"num_frames": 5}, 5), ({"fps": 2}, 4), ({"num_frames": -1}, 50)],
)
def test_fetch_video_takes_the_frames_that_vllm_takes(tmp_path, settings, count):
    (file := tmp_path / "a.mp4").write_bytes(clip())  # 50 frames in two seconds
    numbers = [index * 49 // (count - 1) for index in range(count)]

    frames, metadata = video = fetch_video(file.as_uri(), settings)

    assert metadata["frames_indices"] == numbers
    assert [metadata[key] for key in ("total_num_frames", "fps", "duration")] == [50, 25, 2]
    assert np.abs(frames.astype(int) - by_ffmpeg(clip())[numbers]).mean() < 2
    with opened(video) as as_input:
        assert (as_input.info.frames, as_input.info.fps) == (50, 25)
        assert as_input.chosen == (None if count == 50 else tuple(numbers))


def test_encoded_frames_can_be_fetched_again():
    frames = np.stack([np.full((16, 24, 3), 60 * index, np.uint8) for index in range(3)])

    again, metadata = fetch_video(url := encode_video_url(frames))

    assert url == video_url(b"", "video/jpeg") + encode_video_base64(frames)
    np.testing.assert_allclose(again, frames, atol=2)
    assert (metadata["fps"], metadata["do_sample_frames"]) == (1, False)
    with pytest.raises(ValueError, match="only as JPEG"):
        encode_video_url(frames, format="PNG")
