"""A large video is read from disk, and gives what the same file gives from memory."""

import gc
import gzip
import os
import resource
import tracemalloc
from contextlib import closing, contextmanager

import numpy as np
import pytest

from mmcore import EngineArgs, InvalidRequest
from mmcore.errors import Overloaded
from mmcore.inputs.budget import Reservations
from mmcore.inputs.media import MediaLoader
from mmcore.inputs.on_disk import PART_BYTES, FileOnDisk, in_place
from support.clips import by_ffmpeg, by_mmcore, clip, large_clip
from support.loopback import loopback_server
from support.videos import animation, frames, video_url

TAKEN = [0, 17, 18, 49]


@contextmanager
def offered(data, how, folder):
    if how == "data":
        yield video_url(data)
    elif how == "file":
        (folder / "video").write_bytes(data)
        yield (folder / "video").as_uri()
    else:
        headers = {"Content-Encoding": "gzip"} if how == "gzip" else {}
        body = gzip.compress(data, 1) if headers else data
        with loopback_server(lambda _: (200, headers, body)) as host:
            yield f"{host}/video"


def load(url, folder, **settings):
    settings |= {"allowed_media_domains": ["127.0.0.1"], "allowed_local_media_path": str(folder)}
    with closing(Reservations()) as reservations:
        return MediaLoader(EngineArgs(**settings)).load_video(url, "Video 1", reservations)


def loaded(data, folder, how="file", **settings):
    with offered(data, how, folder) as url:
        return load(url, folder, **settings)


@pytest.mark.parametrize("suffix", ["mp4", "mov", "mkv", "ts", "avi"])
def test_the_frames_are_ffmpegs_in_any_container(suffix, tmp_path):
    data = large_clip(suffix)

    file = loaded(data, tmp_path)

    assert isinstance(file, FileOnDisk)
    assert np.abs(by_mmcore(file, TAKEN).astype(int) - by_ffmpeg(data)[TAKEN]).mean() < 2
    assert np.array_equal(by_mmcore(file, TAKEN), by_mmcore(data, TAKEN))


def test_every_way_gives_the_same_bytes_under_one_digest(tmp_path):
    data = large_clip()
    files = [loaded(data, tmp_path, how) for how in ("data", "file", "http", "gzip")]
    files.append(in_place(tmp_path / "video"))

    assert [file.content.read(0, file.content.size) == data for file in files] == [True] * 5
    assert len({file.digest for file in files}) == 1
    assert loaded(data[:-1] + bytes([data[-1] ^ 1]), tmp_path).digest != files[0].digest


@pytest.mark.parametrize("how", ["file", "http"])
def test_memory_does_not_grow_with_the_file(how, tmp_path):
    data = large_clip() + (64 << 20).to_bytes(4, "big") + b"free" + bytes((64 << 20) - 8)
    by_mmcore(loaded(large_clip(), tmp_path, how), TAKEN)  # for the imports
    with offered(data, how, tmp_path) as url:
        tracemalloc.start()
        try:
            by_mmcore(load(url, tmp_path), TAKEN)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()

    assert peak < 8 << 20


def test_a_file_that_changes_afterwards_is_still_the_one_that_was_hashed(tmp_path):
    file = loaded(large_clip(), tmp_path)

    (tmp_path / "video").write_bytes(bytes(len(large_clip())))

    assert np.array_equal(by_mmcore(file, TAKEN), by_mmcore(large_clip(), TAKEN))


@pytest.mark.parametrize("how", ["data", "file", "http"])
def test_a_small_file_and_an_animation_stay_in_memory(how, tmp_path):
    for data in (clip(), animation(frames(2)) + bytes(3 * PART_BYTES)):
        assert loaded(data, tmp_path, how) == data
        if how == "file":
            assert in_place(tmp_path / "video") is None


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi"])
def test_a_file_that_is_cut_short_is_refused(suffix, tmp_path):
    file = loaded(large_clip(suffix)[: -PART_BYTES // 2], tmp_path)

    with pytest.raises(InvalidRequest, match=r"Video 1 is damaged: .* cut short"):
        by_mmcore(file, TAKEN)


@pytest.mark.parametrize("how", ["file", "http", "gzip"])
def test_the_limit_on_bytes_holds(how, tmp_path):
    with pytest.raises(InvalidRequest, match="--max-media-bytes"):
        loaded(large_clip(), tmp_path, how, max_media_bytes=len(large_clip()) - 1)


@pytest.mark.parametrize("how", ["data", "file", "http"])
def test_a_full_temporary_folder_is_named(how, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with offered(large_clip(), how, tmp_path) as url:
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(large_clip()) - 1, limits[1]))
        try:
            with pytest.raises(Overloaded, match="another TMPDIR"):
                load(url, tmp_path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_the_copy_goes_with_its_last_use(tmp_path):
    file = loaded(large_clip(), tmp_path)
    link = f"/proc/self/fd/{file.content.descriptor}"
    assert os.stat(link).st_nlink == 0
    by_mmcore(file, TAKEN)
    gc.disable()
    try:
        del file
        assert not os.path.lexists(link)
    finally:
        gc.enable()
