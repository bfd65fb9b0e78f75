"""Small videos made by the ffmpeg command, and their frames as that command and mmcore see them."""

import io
import shlex
import struct
import tempfile
from functools import cache
from pathlib import Path
from shutil import which
from subprocess import run

import numpy as np
import pytest
from PIL import Image

from mmcore.inputs.video import VideoLimits, open_video, video_source

LIMITS = VideoLimits(max_pixels=10**7, max_seconds=3600)
H264 = "-c:v libx264 -preset veryfast -g 12 -bf 3 -b_strategy 0"
HEVC = "-c:v libx265 -preset ultrafast -x265-params log-level=none:keyint=12:pools=none"
VP9 = "-c:v libvpx-vp9 -deadline realtime -cpu-used 8 -g 12"


def pattern(size="96x64", rate=25, seconds=2):
    """ffmpeg's input of a picture that moves in every frame."""
    return f"-f lavfi -i testsrc2={size}:r={rate}:d={seconds}"


@cache
def ffmpeg(flags, suffix, *inputs):
    """The file that it writes, or without a suffix its output. `inputs` are {0}, {1} and so on."""
    pytest.importorskip("av")
    if not which("ffmpeg"):
        pytest.skip("ffmpeg is not on PATH: `apt-get install ffmpeg`.")
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"input{index}") for index in range(len(inputs))]
        for path, data in zip(paths, inputs, strict=True):
            path.write_bytes(data)
        made = Path(folder, f"made.{suffix}")
        words = ["ffmpeg", "-v", "error", *shlex.split(flags.format(*paths))]
        done = run([*words, made if suffix else "-"], capture_output=True, input=b"")
        assert done.returncode == 0, done.stderr.decode()
        return made.read_bytes() if suffix else done.stdout


def clip(flags=H264, suffix="mp4", **source):
    return ffmpeg(f"{pattern(**source)} {flags}", suffix)


def large_clip(suffix="mp4"):
    """A few MiB, so that it is not held in memory."""
    return clip(f"-vf noise=alls=60:allf=t {H264} -qp 12", suffix, size="320x240")


def by_ffmpeg(data, filters="null"):
    flags = f"-i {{0}} -an -vf {filters} -vsync passthrough -pix_fmt rgb24 -c:v ppm -f image2pipe"
    pictures = ffmpeg(flags, "", data)
    width, height = Image.open(io.BytesIO(pictures)).size
    header, size = len(f"P6\n{width} {height}\n255\n"), 3 * width * height
    rows = np.frombuffer(pictures, np.uint8).reshape(-1, header + size)
    return rows[:, header:].reshape(-1, height, width, 3)


def opened(value, limits=LIMITS, **options):
    return open_video(video_source(value, 1), 1, limits, **options)


def by_mmcore(value, numbers=None, **options):
    with opened(value, **options) as video:
        numbers = numbers or video.chosen or range(video.info.frames)
        return np.stack([np.asarray(frame) for frame in video.frames(numbers)])


def with_matrix(mp4, a, b, c, d):
    """Sets the first track's display matrix, as a phone does."""
    offset = mp4.index(b"tkhd") + 44
    matrix = struct.pack(">9i", a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30)
    return mp4[:offset] + matrix + mp4[offset + len(matrix) :]
