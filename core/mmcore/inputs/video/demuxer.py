"""Opens a container so that it can reach nothing else, and reads its pictures' packets."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import Any

import av
from av.stream import Discard, Disposition

from mmcore.errors import InvalidRequest
from mmcore.inputs.video import matroska
from mmcore.inputs.video.base import Damaged, FileBytes

Packet = Any  # av.Packet, which is generic only in some releases

# Playlists, concat lists and the like are left out: they name other files.
_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf",
    "protocol_whitelist": "none",
    "codec_whitelist": "none",  # else opening decodes frames, before any limit is checked
}
# A title need not be UTF-8. PyAV 19 always allows for that, and no longer takes the argument.
_ANY_TAGS: dict[str, Any] = (
    {"metadata_errors": "replace"} if int(av.__version__.partition(".")[0]) < 19 else {}
)
_FORMATS = "MP4, MOV, WebM, MKV, AVI, MPEG-TS, MPEG, FLV, Ogg, WMV, GIF or WebP"
_NOT_VIDEOS = {
    b"<html": "an HTML page",
    b"<!doctype html": "an HTML page",
    b"#extm3u": "an HLS playlist",
    b"<mpd": "a DASH manifest",
    b"ffconcat": "a list of other files",
    b"%pdf-": "a PDF document",
}
_MP4_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free")
_COVER_ART = Disposition.attached_pic | Disposition.timed_thumbnails
_LONGEST_STEP = 10  # seconds; in a broadcast stream, a longer one is a new clock


class Demuxer:
    def __init__(self, data: FileBytes, name: str) -> None:
        self._data, self._name = data, name
        self._file = io.BytesIO(data) if isinstance(data, bytes) else data
        self._settings: Any = None
        self._open()
        self.format = self._container.format.name.split(",")[0]
        self.can_seek = self.format in ("mov", "matroska", "avi")  # the others have no index
        self.has_times = self.format not in ("avi", "asf")  # these give only the decoding order
        self._intact = range(0)  # bytes that have been checked
        if self._is_cut_short():
            raise Damaged("the file is cut short")

    def close(self) -> None:
        self._container.close()

    def rewind(self) -> None:
        """Also replaces `stream` and its decoder."""
        self.close()
        self._open()

    def seek(self, time: int) -> bool:
        """Goes to about the last key frame before `time`, in the stream's units, if it can."""
        try:
            self._container.seek(time, stream=self.stream)
        except av.FFmpegError:
            return False
        return True

    def key_frame_before(self, time: int) -> int | None:
        """Its time as the index has it, which may be a few frames before it is shown."""
        entries = self.stream.index_entries
        index = entries.search_timestamp(time) if self.can_seek else -1
        return entries[index].timestamp if index >= 0 else None

    def packets(self) -> Iterator[Packet]:
        """From where it is, in decoding order, each with a `pts`."""
        shift, last, step = 0, None, 1
        for packet in self._container.demux(self.stream):
            if not packet.size:
                # The end. PyAV can fail beyond it, if the file brought in a new stream on the way.
                if packet.pts is None and packet.dts is None and packet.pos is None:
                    return
                continue
            if packet.is_keyframe:
                self._repeat_settings(packet)
            if not self.has_times:
                packet.pts = packet.dts
            if packet.pts is None:
                packet.pts = packet.dts if packet.dts is not None else (last or 0) + step
            clock = packet.pts if packet.dts is None else packet.dts
            if self.format in ("mpegts", "mpeg") and last is not None:
                if not -0.5 < (clock - last) * self.tick < _LONGEST_STEP:
                    shift += last + step - clock
                packet.pts += shift
            last, step = clock, packet.duration or step
            yield packet

    def check_intact(self, first: Packet | None, last: Packet | None) -> None:
        """Lost packets would pass for a picture that stays on screen. None is the file's end."""
        if self.format != "matroska" or first is None:
            return
        entries = self.stream.index_entries
        if (index := entries.search_timestamp(first.pts)) < 0:
            return
        start, end = entries[index].pos, len(self._data) if last is None else last.pos
        if start not in self._intact:
            self._intact = range(start, start)
        self._intact = range(self._intact.start, matroska.walk(self._data, self._intact.stop, end))

    def _repeat_settings(self, packet: Packet) -> None:
        """A change of settings comes with one packet only, which may never be decoded."""
        if packet.has_sidedata("new_extradata"):
            self._settings = packet.get_sidedata("new_extradata")
        elif self._settings:
            packet.set_sidedata(self._settings)

    def _open(self) -> None:
        self._settings = None
        self._file.seek(0)
        try:
            self._container = av.open(self._file, "r", container_options=_OPTIONS, **_ANY_TAGS)
        except (av.FFmpegError, OSError, ValueError) as error:
            raise self._why_unreadable() from error
        streams = [s for s in self._container.streams.video if not s.disposition & _COVER_ART]
        if not streams:
            what = "only sound" if self._container.streams.audio else "no video track"
            raise self._without_pictures(what)
        self.stream: av.VideoStream = max(streams, key=_preference)
        if self.stream.codec_context is None:
            raise InvalidRequest(
                f"{self._name} is in a codec that cannot be decoded. Re-encode it as H.264."
            )
        self.tick = float(self.stream.time_base or 1)  # in seconds
        for other in self._container.streams:
            if other is not self.stream:
                other.discard = Discard.all

    def _why_unreadable(self) -> Exception:
        head = self._data[:1024]
        if head[4:8] in _MP4_BOXES:
            return Damaged("its index is missing or unreadable, as when a file is cut short")
        if head.startswith(matroska.SIGNATURE):
            return Damaged("its header is unreadable")
        if head.startswith((b"ID3", b"fLaC", b"\xff\xfb")) or head[8:12] == b"WAVE":
            return self._without_pictures("only sound")
        start = head.lower()
        found = next((f" but {what}" for mark, what in _NOT_VIDEOS.items() if mark in start), "")
        return InvalidRequest(
            f"{self._name} is not a video file{found if start else ': it is empty'}. "
            f"Send the video itself, as {_FORMATS}."
        )

    def _without_pictures(self, content: str) -> InvalidRequest:
        return InvalidRequest(f"{self._name} has no pictures: it holds {content}. Send a video.")

    def _is_cut_short(self) -> bool:
        size = len(self._data)
        if self.format == "matroska":
            return matroska.stated_size(self._data) > size
        if self.format == "avi":  # one that was written to a pipe states the largest size
            return size < int.from_bytes(self._data[4:8], "little") < 0xFFFFFFFF
        if self.format == "mov" and (count := len(self.stream.index_entries)):
            last = self.stream.index_entries[count - 1]
            return last.pos + last.size > size
        return False


def _preference(stream: av.VideoStream) -> tuple[bool, bool, bool, int]:
    decoder = stream.codec_context
    is_default = bool(stream.disposition & Disposition.default)
    pixels = decoder.width * decoder.height if decoder else 0
    return decoder is not None, stream.frames != 1, is_default, pixels
