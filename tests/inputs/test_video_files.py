"""A video file gives the frames that ffmpeg's own command gives."""

import io
import random
from itertools import islice

import numpy as np
import pytest
from PIL import Image

from support.clips import (
    H264,
    HEVC,
    VP9,
    by_ffmpeg,
    by_mmcore,
    clip,
    ffmpeg,
    opened,
    pattern,
    with_matrix,
)

av = pytest.importorskip("av")

SOUND = "-f lavfi -i sine=d=4:r=8000"
# In H.264 and HEVC a chroma sample lies on a pixel's left. Before 7.1, ffmpeg must be told so.
SCALE = "scale=in_h_chr_pos=0"
UNEVEN = r"-vf select='lt(n\,10)+not(mod(n\,7))+gt(n\,40)' -vsync vfr"


def distance(ours, theirs):
    return np.abs(ours.astype(int) - theirs).mean(axis=(-3, -2, -1))


def assert_same(data, expected=None, slack=0):
    """In one pass and with seeks. `slack` is for what two releases of FFmpeg round differently."""
    expected = by_ffmpeg(data) if expected is None else expected
    count, chance = len(expected), random.Random(0)
    subsets = [sorted(chance.choices(range(count), k=k)) for k in (3, 8, 20)]
    with opened(data) as video:
        assert (video.info.frames, video.info.height, video.info.width) == expected.shape[:3]
        for numbers in [range(count), *subsets, *([n] for n in reversed(range(count)))]:
            for number, frame in zip(numbers, video.frames(numbers), strict=True):
                ours = np.asarray(frame)
                assert distance(ours, expected[number]) <= slack, (number, numbers)
                assert not slack or distance(ours, expected).argmin() == number


USUAL = [
    *((codec, suffix) for codec in (H264, HEVC) for suffix in ("mp4", "mov", "mkv", "ts")),
    *((f"{H264} -x264-params open-gop=1", suffix) for suffix in ("mp4", "mkv", "ts")),
    (f"{HEVC}:temporal-layers=1", "mp4"),
    (f"{H264} -bf 0 -x264-params intra-refresh=1", "mp4"),
    (f"{H264} -movflags frag_keyframe+empty_moov", "mp4"),
    (f"{H264} -output_ts_offset 7.3", "mkv"),
    (f"{H264} -color_range pc -pix_fmt yuvj420p", "mp4"),
    (f"{H264} -colorspace bt709", "mp4"),
    (f"{SOUND} {VP9} -c:a libopus -live 1", "webm"),
    (H264, "avi"),
    (VP9, "webm"),
    ("-c:v libaom-av1 -usage realtime -cpu-used 8 -g 12", "mp4"),
]
RARE = [
    (f"{H264} -movflags dash+global_sidx", "mp4"),
    (f"{H264} -movflags negative_cts_offsets", "mp4"),
    (f"{H264} -use_editlist 0", "mp4"),
    (f"{H264} -output_ts_offset 7.3", "mp4"),
    (f"{H264} -colorspace bt2020nc", "mp4"),
    (f"{SOUND} {H264}", "mp4"),
    (f"{SOUND} {H264} -c:a flac", "mkv"),
    (f"{H264} -bf 0", "avi"),
    (H264, "flv"),
    (f"{VP9} -color_range pc", "webm"),
    ("-c:v libvpx -deadline realtime -g 12", "webm"),
]


@pytest.mark.parametrize(
    ("flags", "suffix"), [*USUAL, *(pytest.param(*case, marks=pytest.mark.slow) for case in RARE)]
)
def test_formats(flags, suffix):
    data = clip(flags, suffix)

    assert_same(data)
    with opened(data) as video:
        assert video.info.fps == 25


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "suffix"),
    [
        (f"{VP9} -pix_fmt yuv420p10le", "webm"),
        (f"{VP9} -vf scale=95:63", "webm"),
        (f"{H264} -pix_fmt yuv444p", "mp4"),
        ("-c:v prores", "mov"),
        ("-c:v mjpeg", "avi"),
        ("-c:v mpeg4 -bf 2", "avi"),
        ("-c:v mpeg2video -bf 2", "mpg"),
        ("-c:v libtheora", "ogv"),
        ("-c:v wmv2", "wmv"),
    ],
)
def test_other_depths_sizes_and_codecs(flags, suffix):
    assert_same(clip(flags, suffix), slack=1)


@pytest.mark.parametrize(
    "matrix",
    [(0, b, c, 0) for b in (1, -1) for c in (1, -1)]
    + [(-1, 0, 0, 1), (1, 0, 0, -1), (-1, 0, 0, -1)],
)
def test_a_turned_or_mirrored_video_is_upright(matrix):
    data = with_matrix(clip(HEVC, "mov", seconds=0.4), *matrix)

    assert_same(data)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_a_rate_that_milliseconds_cannot_express(suffix):
    data = clip(H264, suffix, rate="30000/1001")

    assert_same(data)
    with opened(data) as video:
        assert video.info.fps == 30000 / 1001


@pytest.mark.parametrize(
    ("flags", "suffix"), [(H264, "mp4"), (HEVC, "mov"), (H264, "mkv"), (f"{VP9} -live 1", "webm")]
)
def test_at_a_variable_rate_a_frame_is_what_is_on_screen_at_its_time(flags, suffix):
    data = clip(f"{UNEVEN} {flags}", suffix)
    with opened(data) as video:
        info = video.info

    assert info.duration == pytest.approx(2, abs=0.1)
    assert_same(data, by_ffmpeg(data, f"fps={info.fps}:eof_action=pass")[: info.frames])


def test_count_and_rate_are_the_headers_where_it_is_right():
    data = clip(f"{UNEVEN} {H264} -bf 0")

    with av.open(io.BytesIO(data)) as container, opened(data) as video:
        stream = container.streams.video[0]
        assert (video.info.frames, video.info.fps) == (stream.frames, float(stream.average_rate))


def test_a_browsers_recording_states_no_duration_rate_or_index():
    data = clip(f"{VP9} -live 1", "webm")
    rate = data.index(bytes.fromhex("23e38384"))
    data = data[:rate] + b"\xec\x86" + data[rate + 2 :]  # now padding

    assert_same(data)


@pytest.mark.parametrize("codec", [H264, HEVC])
def test_frames_that_an_edit_list_hides_are_left_out(codec):
    trimmed = ffmpeg("-ss 0.68 -i {0} -c copy", "mp4", clip(codec))

    assert_same(trimmed, by_ffmpeg(clip(codec))[17:])


def test_a_broadcast_that_starts_between_key_frames():
    data = clip(H264, "ts")

    assert_same(data[len(data) // 188 // 3 * 188 :])


def test_joined_streams_play_in_turn_at_the_size_of_the_first():
    first, second = clip(H264, "ts"), clip(H264, "ts", size="192x128", seconds=1)

    frames = by_mmcore(first + second)

    assert np.array_equal(frames[:50], by_ffmpeg(first))
    assert distance(frames[50:], by_ffmpeg(second, f"{SCALE}:w=96:h=64")).max() <= 1


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_wide_pixels_are_made_square(suffix):
    data = clip(f"-vf setsar=3/2 {H264}", suffix, seconds=0.4)

    assert_same(data, by_ffmpeg(data, f"{SCALE}:w=144:h=64"))


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi"])
def test_a_title_that_is_not_utf8(suffix):
    data = clip(f"{H264} -metadata title=caf? -metadata:s:v title=caf?", suffix)
    assert b"caf?" in data

    assert_same(data.replace(b"caf?", "café".encode("latin-1")), by_ffmpeg(data))


def test_cover_art_is_not_the_video():
    cover = clip("-frames:v 1", "png", size="320x240")
    flags = "-i {0} -i {1} -map 0 -map 1 -c copy -disposition:0 attached_pic"

    assert_same(ffmpeg(flags, "mp4", cover, clip()), by_ffmpeg(clip()))


@pytest.mark.parametrize("codec", [H264, HEVC])
def test_ten_bits(codec):
    data = clip(f"{codec} -pix_fmt yuv420p10le -colorspace bt709", "mov")

    assert_same(data, by_ffmpeg(data, SCALE))


def test_interlaced_frames():
    data = clip(f"{H264} -flags +ildct+ilme", "ts")
    # PyAV 19 converts colours as ffmpeg does by default. Earlier releases take each field alone.
    by_field = int(av.__version__.partition(".")[0]) < 19

    assert_same(data, by_ffmpeg(data, "scale=interl=1" if by_field else "null"))


def test_settings_that_change_midway_are_kept_when_their_packet_is_skipped():
    parts = [clip(f"{H264} -bf 0 -coder 0 -qp {qp}") for qp in (20, 30)]
    with av.open(file := io.BytesIO(), "w", "flv") as joined:
        for index, part in enumerate(parts):
            with av.open(io.BytesIO(part)) as source:
                own = source.streams.video[0]
                stream = joined.streams[0] if index else joined.add_stream_from_template(own)
                for number, packet in enumerate(islice(source.demux(), 50)):
                    packet.pts = packet.dts = packet.pts + index * own.duration
                    packet.stream = stream
                    if index and not number:
                        settings = own.codec_context.extradata
                        code = av.packet.packet_sidedata_type_from_literal("new_extradata")
                        side = av.packet.PacketSideData(code, len(settings))
                        side.update(settings)
                        packet.set_sidedata(side)
                    joined.mux(packet)

    assert_same(file.getvalue(), np.concatenate([by_ffmpeg(part) for part in parts]))


@pytest.mark.parametrize(("flags", "suffix"), [(H264, "mp4"), (HEVC, "mp4"), (VP9, "webm")])
def test_a_larger_machines_threads_give_the_same_frames(flags, suffix, monkeypatch):
    monkeypatch.setattr("mmcore.inputs.video.decoder.usable_cores", lambda: 8)

    assert_same(clip(flags, suffix))


def test_a_video_of_one_frame():
    assert_same(clip(f"{H264} -frames:v 1"))
    assert_same(clip(f"{VP9} -frames:v 1", "webm"))


def test_transparency_shows_the_background():
    data = ffmpeg("-f lavfi -i color=red@0:16x16:d=0.1,format=rgba -c:v png", "mov")

    assert (by_mmcore(data, background=(1, 2, 3)) == (1, 2, 3)).all()


@pytest.mark.parametrize(
    ("transfer", "colours"),
    [
        ("smpte2084", [(20,) * 3, (128,) * 3, (200, 150, 120), (70, 110, 190), (90, 160, 80)]),
        # zscale departs from the standard's HLG for colours, but not for greys.
        ("arib-std-b67", [(level,) * 3 for level in (0, 20, 64, 128, 200)]),
    ],
)
def test_ordinary_colours_survive_a_trip_through_hdr(transfer, colours):
    chart = Image.fromarray(np.uint8([[*colours, (255, 255, 255)]])).resize((96, 16), 0)
    chart.save(file := io.BytesIO(), "PNG")
    to_hdr = f"zscale=tin=bt709:pin=bt709:t={transfer}:p=bt2020:m=bt2020nc:r=tv:npl=203"
    tags = f"-color_trc {transfer} -color_primaries bt2020 -colorspace bt2020nc"
    flags = f"-i {{0}} -vf format=gbrp,{to_hdr},format=yuv420p10le {tags} {VP9} -lossless 1"

    *shown, white = by_mmcore(ffmpeg(flags, "webm", file.getvalue()))[0, 8, 8::16].astype(int)

    assert np.abs(np.array(shown) - colours).max() <= 10
    assert white.min() >= 230  # a little is kept for highlights


@pytest.mark.parametrize("primaries", ["smpte432", "bt2020"])
def test_ordinary_colours_survive_a_trip_through_a_wide_gamut(primaries):
    colours = [(128,) * 3, (255,) * 3, (220, 70, 60), (200, 150, 120), (70, 90, 200), (80, 190, 70)]
    Image.fromarray(np.uint8([colours])).resize((96, 16), 0).save(file := io.BytesIO(), "PNG")
    widen = f"zscale=tin=bt709:pin=bt709:t=bt709:p={primaries}:m=smpte170m:r=pc"
    tags = f"-color_trc bt709 -color_primaries {primaries} -colorspace smpte170m -color_range pc"
    flags = f"-i {{0}} -vf format=gbrp,{widen},format=yuv444p {tags} -c:v libx264 -qp 0"

    shown = by_mmcore(ffmpeg(flags, "mov", file.getvalue()))[0, 8, 8::16].astype(int)

    assert np.abs(shown - colours).max() <= 4


@pytest.mark.parametrize(("flags", "suffix"), [(H264, "mp4"), (HEVC, "mov"), (VP9, "webm")])
def test_a_long_video_is_neither_read_nor_decoded_between_its_frames(flags, suffix, monkeypatch):
    from mmcore.inputs.video.demuxer import Demuxer

    short = clip(flags, suffix)
    long, read, packets = (
        ffmpeg("-stream_loop 99 -i {0} -c copy", suffix, short),
        [],
        Demuxer.packets,
    )
    monkeypatch.setattr(Demuxer, "packets", lambda own: (read.append(p) or p for p in packets(own)))

    frames = by_mmcore(long, [7, 2023, 4999])

    assert np.array_equal(frames, by_ffmpeg(short)[[7, 23, 49]])
    assert len(read) < 250


@pytest.mark.parametrize(("flags", "suffix"), [("", "gif"), ("-c:v apng", "apng")])
def test_animations(flags, suffix):
    data = ffmpeg(f"{pattern(seconds=0.4)} {flags}", suffix)

    assert_same(data)
    with opened(data) as video:
        assert video.info.fps == 25
