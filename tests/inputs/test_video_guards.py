"""A bad video is refused with its cause, and no file makes the decoder open another."""

import io
import os
import random
import struct
from contextlib import contextmanager, suppress
from threading import Event, Thread

import numpy as np
import pytest

from mmcore.errors import InvalidRequest
from mmcore.inputs.video import VideoLimits
from support.clips import H264, HEVC, VP9, by_ffmpeg, by_mmcore, clip, ffmpeg, opened
from support.loopback import loopback_server

av = pytest.importorskip("av")


def refusal(data, numbers=None, **options):
    with pytest.raises(InvalidRequest, match=r"^Video 1 ") as raised:
        by_mmcore(data, numbers, **options)
    return str(raised.value)


def playlist(address):
    return f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{address}\n#EXT-X-ENDLIST\n".encode()


def manifest(address):
    return (
        '<MPD xmlns="urn:mpeg:dash:schema:mpd:2011" type="static" mediaPresentationDuration="PT2S" '
        'profiles="urn:mpeg:dash:profile:isoff-on-demand:2011"><Period><AdaptationSet '
        f'mimeType="video/mp4"><Representation id="1" bandwidth="1"><BaseURL>{address}</BaseURL>'
        "</Representation></AdaptationSet></Period></MPD>"
    ).encode()


def concat_list(address):
    return f"ffconcat version 1.0\nfile {address}\n".encode()


def reference_movie(address):
    """A MOV whose samples are in another file, named by a Macintosh alias record."""
    data, path = bytearray(clip(H264, "mov")), address.encode()
    path += bytes(len(path) % 2)
    record = bytes(130) + struct.pack(">HH", 1, 1) + bytes(16)
    record += struct.pack(">HH", 2, len(path)) + path + struct.pack(">hH", -1, 0)
    entry = data.rindex(b"url ")
    data[entry : entry + 8] = b"alis" + bytes(4) + record
    for box in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref", b"alis"):
        at = data.rindex(box, 0, entry + 4) - 4
        struct.pack_into(">I", data, at, struct.unpack_from(">I", data, at)[0] + len(record))
    return bytes(data)


@contextmanager
def watched_file(path):
    """A pipe, whose writer learns that somebody has opened it."""
    os.mkfifo(path)
    was_opened = Event()

    def write():
        with open(path, "wb"):
            was_opened.set()

    (writer := Thread(target=write)).start()
    try:
        yield was_opened
    finally:
        reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        writer.join()
        os.close(reader)


@pytest.mark.parametrize("naming", [playlist, manifest, concat_list, reference_movie])
def test_a_file_cannot_name_another_file_or_an_address(naming, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    asked = []
    with (
        loopback_server(lambda request: asked.append(request.path) or (404, {}, b"")) as url,
        watched_file(tmp_path / "other.ts") as was_opened,
    ):
        for address in ("other.ts", f"file:{tmp_path}/other.ts", f"{url}/other.ts"):
            refusal(naming(address))

        assert not asked and not was_opened.is_set()


def test_pyav_left_to_itself_follows_such_a_list(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with watched_file(tmp_path / "other.ts") as was_opened:
        with suppress(av.FFmpegError):
            av.open(io.BytesIO(concat_list("other.ts")))

        assert was_opened.is_set()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "it is empty"),
        (b"<!DOCTYPE html><html>Sign in</html>", "an HTML page"),
        (b"%PDF-1.7\n", "a PDF"),
        (playlist("a.ts"), "an HLS playlist"),
        (random.Random(0).randbytes(5000), "not a video file"),
    ],
    ids=range(5),
)
def test_what_is_not_a_video(data, cause):
    assert cause in refusal(data)


@pytest.mark.parametrize("suffix", ["m4a", "mka", "ogg", "mp3", "wav"])
def test_sound_alone_has_no_pictures(suffix):
    assert "only sound" in refusal(ffmpeg("-f lavfi -i sine=d=0.2", suffix))


def test_a_songs_cover_is_not_a_video():
    flags = "-f lavfi -i sine=d=0.2 -i {0} -map 0 -map 1 -c:v copy -disposition:v attached_pic"

    assert "no pictures" in refusal(ffmpeg(flags, "m4a", clip("-frames:v 1", "png")))


@pytest.mark.parametrize(
    ("flags", "suffix"),
    [
        (H264, "mp4"),
        (f"{H264} -movflags faststart", "mp4"),
        (f"{H264} -movflags frag_keyframe+empty_moov", "mp4"),
        (H264, "mkv"),
        (VP9, "webm"),
        (H264, "avi"),
        ("", "gif"),
        ("-c:v apng", "apng"),
        ("-c:v libwebp_anim", "webp"),
    ],
)
def test_a_file_that_is_cut_short_is_refused_whatever_frame_is_wanted(flags, suffix):
    data = clip(flags, suffix)

    assert "cut short" in refusal(data[: len(data) * 2 // 3], [0])


@pytest.mark.parametrize(
    ("flags", "suffix"), [(H264, "mp4"), (HEVC, "mp4"), (H264, "mkv"), (VP9, "webm")]
)
def test_a_hole_gives_an_error_or_the_right_frame(flags, suffix):
    data = clip(flags, suffix)
    with av.open(io.BytesIO(data)) as container:
        start = [packet.pos for packet in container.demux()][19]
    expected, refused = by_ffmpeg(data), []
    holed = data[:start] + bytes(len(data) // 8) + data[start + len(data) // 8 :]

    for number in range(50):
        try:
            [frame] = by_mmcore(holed, [number])
        except InvalidRequest as error:
            refused.append(number)
            assert "is damaged" in str(error)
        else:
            assert np.array_equal(frame, expected[number]), number
    assert refused and 0 not in refused


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "avi", "flv", "gif"])
def test_random_damage_raises_nothing_but_a_refusal(suffix):
    data, chance = clip(H264 * (suffix != "gif"), suffix, seconds=1), random.Random(0)
    for _ in range(20):
        broken, edge = bytearray(data), chance.choice([1200, len(data)])
        for _ in range(6):
            broken[chance.randrange(-edge, edge)] = chance.randrange(256)
        with suppress(InvalidRequest), opened(broken) as video:
            count, size = video.info.frames, (video.info.width, video.info.height)
            assert [frame.size for frame in video.frames([0, count // 2, count - 1])] == [size] * 3


@pytest.mark.parametrize(
    ("flags", "suffix"), [(H264, "mp4"), (f"{VP9} -live 1", "webm"), (H264, "ts"), ("", "gif")]
)
def test_limits_are_exact_and_checked_on_opening(flags, suffix):
    data = clip(flags, suffix)

    assert len(by_mmcore(data, limits=VideoLimits(96 * 64, 2))) == 50
    for limits, flag in [((96 * 64 - 1, 2), "image-pixels"), ((96 * 64, 1.9), "video-seconds")]:
        with pytest.raises(InvalidRequest, match=flag), opened(data, VideoLimits(*limits)):
            pytest.fail("It was opened.")


def test_a_header_that_understates_the_duration_is_not_believed():
    data = clip(H264, "mkv")
    at = data.index(bytes.fromhex("448988")) + 3
    lying = data[:at] + struct.pack(">d", 100.0) + data[at + 8 :]

    assert "longer than 1 " in refusal(lying, [0], limits=VideoLimits(10**6, 1))


@pytest.mark.parametrize("codec", [H264, HEVC])
def test_frames_that_grow_past_the_limit_midway_are_refused(codec):
    data = clip(codec, "ts") + clip(codec, "ts", size="640x480", seconds=0.2)

    assert "--max-image-pixels" in refusal(data, limits=VideoLimits(10**4, 60))


def test_a_flood_of_frames_in_a_short_time_is_refused():
    data = clip(H264, "mp4", size="16x16", rate=1000, seconds=0.5)

    assert "more than 240 frames" in refusal(data, limits=VideoLimits(10**4, 1))
