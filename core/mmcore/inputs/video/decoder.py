"""Finds the packets of the pictures that are shown at given times, and decodes few others.

Reading a packet costs far less than decoding it. So packets are read ahead until it is known which
one is wanted, and decoding starts from the last key frame before that.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice, zip_longest

import av

from mmcore.errors import InvalidRequest
from mmcore.inputs.video.base import Damaged, VideoLimits
from mmcore.inputs.video.codec import MOST_REORDERED, Codec, NotDecoded
from mmcore.inputs.video.demuxer import Demuxer, Packet
from mmcore.machine import usable_cores

_HEAD_PACKETS = 48
_MOST_QUEUED = 1 << 17  # packets; over an hour of frames
_MOST_THREADS = 4  # each holds frames of its own
_RUN_UP_SECONDS = 10  # how much earlier a second attempt starts


class Decoder:
    """Times are in the stream's ticks. It decodes the first picture at once."""

    def __init__(self, demuxer: Demuxer, name: str, limits: VideoLimits) -> None:
        self._demuxer, self._name, self._limits = demuxer, name, limits
        self._packets = demuxer.packets()
        self.head = list(islice(self._packets, _HEAD_PACKETS))
        # Half the cores, since the model and other image workers run meanwhile.
        self._threads = max(1, min(usable_cores() // 2, _MOST_THREADS))
        self._codec = Codec(demuxer, self.head, name, limits, self._threads)
        self._queue: deque[Packet] = deque(self.head)  # read, and not yet decoded
        self._position: int | None = None  # the time of the last packet read, if that is known
        self._key: Packet | None = None  # where the codec started; None if it must start again
        self._has_ended = False  # every packet has been decoded
        self.first = self._first_picture()
        self.start: int = self.first.pts or 0
        # Frames that are reordered and have no times can only be counted from the beginning.
        self._can_jump = demuxer.has_times or not self._codec.reorders

    def pictures(self, times: Sequence[int]) -> Iterator[av.VideoFrame]:
        """`times` ascend."""
        self._position = None
        for time, following in zip_longest(times, times[1:]):
            try:
                picture = self._picture(time, following, since=time)
            except NotDecoded:  # not every frame that is marked as a key frame stands alone
                self._threads = 1  # so that the codec can tell the size of a frame that it refused
                self._rewind()
                earlier = max(self.start, time - int(_RUN_UP_SECONDS / self._demuxer.tick))
                try:
                    picture = self._picture(time, following, since=earlier)
                except NotDecoded as error:
                    seconds = (time - self.start) * self._demuxer.tick
                    raise Damaged(f"its frame at {seconds:.1f} s cannot be decoded") from error
            yield picture

    def _first_picture(self) -> av.VideoFrame:
        """A stream that was cut out of another may begin with packets that cannot be decoded."""
        codec, problem = self._codec, "it has no picture that can be decoded"
        try:
            for count, packet in enumerate(self._unsent(self._queue)):
                self._check_count(count)
                if self._key is None and packet.is_keyframe:
                    self._key = packet
                    codec.restart(packet.pts)
                if self._key is not None:
                    codec.send(packet)
                if codec.decoded:
                    break
            codec.drain()
        except NotDecoded as error:
            raise Damaged(problem) from error
        if not codec.decoded:
            raise Damaged(problem)
        return codec.decoded[0]

    def _picture(self, time: int, following: int | None, since: int) -> av.VideoFrame:
        """Starts from a key frame at or before `since`, unless the codec is already past it."""
        self._approach(time, since if self._can_jump else self.start)
        queue, codec = self._queue, self._codec
        due = [(p.pts, i) for i, p in enumerate(queue) if p.pts <= time and not p.is_discard]
        self._demuxer.check_intact(self._key, queue[-1] if queue else None)
        wanted = max([pts for pts, _ in due] + [codec.last_sent_before(time, self.start)])
        if wanted == self.start:
            return self.first
        # A frame before this one is shown neither at `time` nor at any later time that is wanted.
        horizon = time if following is None else following
        next_wanted = max(
            (p.pts for p in queue if p.pts <= horizon and not p.is_discard), default=wanted
        )

        def send(packet: Packet) -> None:
            codec.send(packet, is_wanted=packet.pts == wanted or packet.pts >= next_wanted)
            codec.forget_before(time)

        for _ in range(due[-1][1] + 1 if due else 0):
            send(queue.popleft())
        # A frame's damage shows when it comes out, so wait for all that this one may refer to.
        if not self._can_jump or (following is not None and not self._will_jump(following)):
            last = max(wanted, codec.latest_sent if due else wanted)
            unsent = self._unsent(queue)
            while not codec.has_reached(last) and (packet := next(unsent, None)) is not None:
                send(packet)
            if codec.has_reached(last):
                return codec.picture(time, wanted)
            self._has_ended = True
        codec.drain()
        self._key = None
        return codec.picture(time, wanted)

    def _will_jump(self, time: int) -> bool:
        return self._is_far(time) or any(p.is_keyframe and p.pts <= time for p in self._queue)

    def _is_far(self, time: int) -> bool:
        key = self._demuxer.key_frame_before(time)
        return self._position is None or (key is not None and key > self._position)

    def _approach(self, time: int, since: int) -> None:
        """Queues every packet that the picture at `time` still needs."""
        if not self._is_far(since):
            self._read_ahead(time, since)
            # At the file's end, the codec has given up all its frames.
            if self._key is not None or (self._has_ended and self._codec.decoded):
                return
        # An index may lead to a key frame that is shown too late.
        target, back = since, max(1, int(0.25 / self._demuxer.tick))
        while self._demuxer.can_seek and target >= self.start and self._demuxer.seek(target):
            self._read_afresh(time, since)
            if self._key is not None:
                return
            target, back = target - back, back * 4
        self._rewind()
        self._read_afresh(time, since)
        if self._key is None:
            self._key = self.head[0]
            self._codec.restart(self.start)

    def _rewind(self) -> None:
        self._demuxer.rewind()
        self._codec = Codec(self._demuxer, self.head, self._name, self._limits, self._threads)
        self._position = None

    def _read_afresh(self, time: int, since: int) -> None:
        self._packets, self._key = self._demuxer.packets(), None
        self._queue.clear()
        self._has_ended = False
        self._read_ahead(time, since)

    def _read_ahead(self, time: int, since: int) -> None:
        earlier, queue = self._queue, deque[Packet]()
        self._queue, key, later = queue, None, 0
        for packet in self._unsent(earlier):
            queue.append(packet)
            self._check_count(len(queue))
            key = packet if packet.is_keyframe else key
            if packet.pts > time:
                later += 1
                if later > MOST_REORDERED and not earlier:
                    break
            elif key is not None and not packet.is_discard and key.pts <= min(packet.pts, since):
                while queue[0] is not key:
                    queue.popleft()
                self._codec.restart(key.pts)
                self._key, key = key, None

    def _unsent(self, queue: deque[Packet]) -> Iterator[Packet]:
        while queue:
            yield queue.popleft()
        # Not `yield from`, which would close the packets when a caller stops early.
        for packet in self._packets:
            self._position = packet.pts
            yield packet

    def _check_count(self, packets: int) -> None:
        if packets > _MOST_QUEUED:
            raise InvalidRequest(
                f"{self._name} has more than {_MOST_QUEUED:,} frames with no key frame. "
                f"Re-encode it."
            )
