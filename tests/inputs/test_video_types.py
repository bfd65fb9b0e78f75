"""Which of a user's files are videos."""

import pytest

from mmcore.inputs.video_files import is_animation, video_type
from support.chats import encoded, picture
from support.clips import clip, ffmpeg
from support.videos import animation, frames


@pytest.mark.parametrize(
    ("suffix", "codec", "expected"),
    [
        ("mp4", "mpeg4", "video/mp4"),
        ("mov", "mpeg4", "video/quicktime"),
        ("mkv", "mpeg4", "video/x-matroska"),
        ("webm", "libvpx", "video/webm"),
        ("avi", "mpeg4", "video/x-msvideo"),
        ("ts", "mpeg2video", "video/mp2t"),
        ("m2ts", "mpeg2video", "video/mp2t"),
        ("mpg", "mpeg2video", "video/mpeg"),
        ("flv", "flv", "video/x-flv"),
    ],
)
def test_a_video_is_known_without_its_name(suffix, codec, expected):
    assert video_type(clip(f"-c:v {codec}", suffix, seconds=0.2)) == expected


def test_other_files_are_not_videos():
    for suffix in ("m4a", "mka"):
        assert video_type(ffmpeg("-f lavfi -i sine=d=0.1 -c:a aac", suffix), f"a.{suffix}") is None
    assert video_type(b"the wide world", "notes") is None
    assert video_type(b"G" * 2000, "main.ts") is None
    assert video_type(encoded(picture()), "photo.mp4") is None
    assert video_type(animation(frames(2)), "a.webp") is None


def test_a_damaged_video_is_known_by_its_name():
    assert video_type(b"", "a.MP4") == "video/mp4"


def test_an_animation_has_several_frames():
    first, second = frames(2)
    for format in ("GIF", "PNG", "WEBP"):
        assert is_animation(encoded(first.copy(), format, save_all=True, append_images=[second]))
        assert not is_animation(encoded(first.copy(), format))
    assert not is_animation(b"GIF89a")
