"""One of FFmpeg's video decoders, set up to report damage and to skip what nothing refers to."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

import av

from mmcore.inputs.video.base import VideoLimits
from mmcore.inputs.video.demuxer import Demuxer, Packet

MOST_REORDERED = 16  # frames that may be decoded before one and shown after it

_PADDING = 1.25  # decoders count a frame's padding among its pixels
# In these, a packet may rightly give no picture, and the last one stays on screen.
_WITH_HIDDEN_FRAMES = ("vp8", "vp9", "mpeg4", "theora", "wmv3", "vc1")


class NotDecoded(Exception):
    """The packets are damaged, or need others that came before them."""


class Codec:
    def __init__(
        self, demuxer: Demuxer, head: Sequence[Packet], name: str, limits: VideoLimits, threads: int
    ) -> None:
        self._name, self._limits, self._has_times = name, limits, demuxer.has_times
        context = self._context = demuxer.stream.codec_context
        limits.check_size(name, context.width, context.height)
        most_pixels = min(int(limits.max_pixels * _PADDING) + (1 << 16), 2**31 - 1)
        context.options = {"max_pixels": str(most_pixels)}
        if context.name == "h264":  # it flags the frames that it had to patch up
            context.reorder_depth = max(context.reorder_depth, _reorder_depth(head))
        else:
            context.options["err_detect"] = "explode"
        context.thread_type, context.thread_count = "FRAME", threads
        self._can_skip = self._has_times and _can_skip(context)
        self.decoded: deque[av.VideoFrame] = deque()
        self._sent: deque[int] = deque()  # the times of the packets that may still give a frame
        self._start = self.latest_sent = 0
        self._is_used = False

    @property
    def reorders(self) -> bool:
        return bool(self._context.has_b_frames)

    def restart(self, time: int) -> None:
        """The next packet is a key frame that is shown at `time`."""
        if self._is_used:
            self._context.flush_buffers()
        self._start = self.latest_sent = time
        self._is_used = False
        self._sent.clear()
        self.decoded.clear()

    def send(self, packet: Packet, is_wanted: bool = True) -> None:
        """A frame that is not wanted is decoded only if others may refer to it."""
        if self._can_skip:
            self._context.skip_frame = "DEFAULT" if is_wanted else "NONREF"
        if not packet.is_discard:
            self._sent.append(packet.pts)
            self.latest_sent = max(self.latest_sent, packet.pts)
        self._decode(packet)

    def drain(self) -> None:
        """Takes out the frames that it holds back. It must then be restarted."""
        self._decode(None)

    def last_sent_before(self, time: int, default: int) -> int:
        times = [*self._sent, *(frame.pts or 0 for frame in self.decoded)]
        return max((sent for sent in times if sent <= time), default=default)

    def has_reached(self, time: int) -> bool:
        return bool(self.decoded) and (self.decoded[-1].pts or 0) >= time

    def forget_before(self, time: int) -> None:
        """Frees the frames that have left the screen by then."""
        while len(self.decoded) > 1 and (self.decoded[1].pts or 0) <= time:
            self.decoded.popleft()

    def picture(self, time: int, wanted: int) -> av.VideoFrame:
        """The frame on screen at `time`, which should be that of the packet at `wanted`."""
        self.forget_before(time)
        if not self.decoded or ((frame := self.decoded[0]).pts or 0) > time:
            raise NotDecoded
        is_pair_of_fields = frame.interlaced_frame and self._context.name == "h264"
        if not (
            frame.pts == wanted or is_pair_of_fields or self._context.name in _WITH_HIDDEN_FRAMES
        ):
            raise NotDecoded
        return frame

    def _decode(self, packet: Packet | None) -> None:
        self._is_used = True
        try:
            frames = self._context.decode(packet)
        except av.error.EOFError:  # it was drained already
            return
        except av.FFmpegError as error:
            self._limits.check_size(self._name, self._context.width, self._context.height)
            raise NotDecoded from error
        for frame in frames:
            self._limits.check_size(self._name, frame.width, frame.height)
            if (not self._has_times or frame.pts is None) and self._sent:
                frame.pts = min(self._sent)
            time = frame.pts or 0
            self._sent = deque(sent for sent in self._sent if sent > time)
            if not frame.is_corrupt:
                self.decoded.append(frame)
            elif time >= self._start:  # earlier ones refer to frames before the key frame
                raise NotDecoded


def _reorder_depth(packets: Sequence[Packet]) -> int:
    """H.264 need not state it, and its decoder drops a frame each time that it guesses too low."""
    times = [packet.pts for packet in packets if not packet.is_discard]
    depths = (sum(earlier > time for earlier in times[:i]) for i, time in enumerate(times))
    return min(max(depths, default=0), MOST_REORDERED)


def _can_skip(context: av.VideoCodecContext) -> bool:
    if context.name == "hevc":
        # A higher temporal layer may refer to a frame that is marked as non-reference.
        header = context.extradata or b""
        return len(header) > 21 and header[0] == 1 and header[21] >> 3 & 7 == 1
    return context.name in ("h264", "mpeg2video")
