"""Finds a file's frame rate and count from its timestamps, since headers may lack or misstate them.

Where the packets at both ends agree with the header, those between them are not read.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from mmcore.inputs.video.base import Damaged, VideoLimits, moment
from mmcore.inputs.video.demuxer import Demuxer, Packet

_END_OF_TIME = 1 << 60
_FRAMES_COMPARED = 16  # with the stated rate, at the start


@dataclass(frozen=True)
class Timeline:
    start: int  # when the first frame is shown, in ticks
    tick: float  # in seconds
    frames: int
    fps: float

    def time_of(self, number: int) -> int:
        return self.start + int(moment(number, self.fps) / self.tick)


def read_timeline(
    demuxer: Demuxer, head: Sequence[Packet], start: int, name: str, limits: VideoLimits
) -> Timeline:
    """`head` is the file's first packets. Leaves the demuxer anywhere."""
    frames, fps = _from_both_ends(demuxer, head, start) or _counted(demuxer, start, name, limits)
    limits.check_length(name, frames / fps, frames)
    return Timeline(start, demuxer.tick, frames, fps)


def _from_both_ends(
    demuxer: Demuxer, head: Sequence[Packet], start: int
) -> tuple[int, float] | None:
    stream = demuxer.stream
    fps = float(stream.average_rate or 0)
    if not (fps > 0 and demuxer.can_seek and demuxer.seek(_END_OF_TIME)):
        return None
    last, is_trimmed = None, any(packet.is_discard for packet in head)
    for packet in demuxer.packets():
        is_trimmed |= packet.is_discard
        if not packet.is_discard and (last is None or packet.pts > last.pts):
            last = packet
    if last is None or last.pts < start:
        return None
    demuxer.check_intact(last, None)

    def place(time: int) -> float:
        return (time - start) * demuxer.tick * fps

    if demuxer.format == "mov" and not is_trimmed and stream.frames == len(stream.index_entries):
        error = place(last.pts + (last.duration or 0)) - stream.frames
        if abs(error) < max(1, stream.frames / 1000):
            return stream.frames, fps
    first = sorted(packet.pts for packet in head if packet.pts >= start)[:_FRAMES_COMPARED]
    final = round(place(last.pts))
    expected = [*enumerate(first), (final, last.pts)]
    is_steady = all(abs(place(time) - number) < 0.25 for number, time in expected)
    return (final + 1, fps) if is_steady else None


def _counted(demuxer: Demuxer, start: int, name: str, limits: VideoLimits) -> tuple[int, float]:
    demuxer.rewind()
    packets, tick = demuxer.packets(), demuxer.tick
    read, frames, last = 0, 0, None
    while some := list(islice(packets, 64)):
        read += len(some)
        for packet in some:
            if packet.pts >= start and not packet.is_discard:
                frames += 1
                last = packet if last is None or packet.pts > last.pts else last
        limits.check_length(name, (last.pts - start) * tick if last else 0, read)
    if last is None:
        raise Damaged("it has no pictures")
    demuxer.check_intact(last, None)
    span, held = (last.pts - start) * tick, (last.duration or 0) * tick
    for stated in (demuxer.stream.average_rate, demuxer.stream.guessed_rate):
        if stated and stated > 0 and abs(span * stated - (frames - 1)) < 0.25:
            return frames, float(stated)
    usual = span / (frames - 1) if span else 1.0
    return frames, frames / (span + max(held, usual))
