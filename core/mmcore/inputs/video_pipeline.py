"""Takes videos from their sources to keyed pieces, remembering the ones that it saw last."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import TypeVar

from mmcore.errors import ContextOverflow
from mmcore.family.video_budget import VideoLayout, VideoRoom
from mmcore.inputs.budget import Budget, Reservations
from mmcore.inputs.colour import Colour
from mmcore.inputs.pieces import placed, plan_digest, settings_digest
from mmcore.inputs.video import VideoSource
from mmcore.inputs.video_work import Frames, VideoWork
from mmcore.lru import LRUCache
from mmcore.machine import available_memory
from mmcore.outputs import VideoUsage
from mmcore.plugin import FrameGroup, VideoOptions
from mmcore.step import Capacity, Piece, PlacedImage

T = TypeVar("T")

# Each turn of a conversation brings its videos again.
_REMEMBERED_VIDEOS = 64
_REMEMBERED_SHARE = 0.05  # of free memory
_LAYOUT_BYTES_PER_TOKEN = 160
# A long video takes many short calls, so that other requests' images get their turns between them.
_CALL_PIXELS, _CALL_GROUPS = 64e6, 32
_DECODER_FRAMES = 4  # what a decoder holds, counted as images
_ANSWER_TOKENS = 512
_STEPS = 8  # of the context, in which a thinned video's room is counted


@dataclass(frozen=True)
class VideoInput:
    source: VideoSource
    number: int
    options: VideoOptions
    background: Colour
    may_thin: bool = True  # not if the request itself has said how many frames it wants


@dataclass(frozen=True)
class PlannedVideo:
    input: VideoInput
    layout: VideoLayout
    key: bytes  # of the source and all that decides its pieces
    start: int = 0

    @property
    def groups(self) -> Sequence[FrameGroup]:
        return self.layout.plan.groups

    @property
    def token_ids(self) -> list[int]:
        return [token for group in self.groups for token in group.plan.token_ids]

    @property
    def usage(self) -> VideoUsage:
        layout = self.layout
        return VideoUsage(len(layout.frames), layout.wanted, layout.tokens, layout.video.duration)


class VideoPipeline:
    def __init__(self, work: VideoWork, capacity: Capacity, decoding: Budget) -> None:
        self._work, self._decoding, self._context = work, decoding, capacity.context
        rows = min(capacity.piece_rows, capacity.longest_span or capacity.piece_rows)
        self._room = VideoRoom(capacity.context - 1, capacity.piece_budget, rows)
        memory = available_memory() * _REMEMBERED_SHARE
        self._layouts: LRUCache[bytes, VideoLayout] = LRUCache(4 * _REMEMBERED_VIDEOS, memory / 8)
        self._recent: LRUCache[bytes, list[PlacedImage]] = LRUCache(_REMEMBERED_VIDEOS, memory)
        self._lock = threading.Lock()

    def plan(
        self, videos: Sequence[VideoInput], other_tokens: int, max_tokens: int | None
    ) -> list[PlannedVideo]:
        """Thins them, if they would not fit beside the rest of the prompt and the answer."""
        planned = [self._plan(video, self._room.tokens) for video in videos]
        context, usual = self._context, min(_ANSWER_TOKENS, self._context // _STEPS)
        answer = min(max_tokens or usual, context // 4)
        whole = [one for one in planned if not one.input.may_thin]
        for video in whole:
            self._check_is_whole(video)
        others = sorted((one for one in planned if one.input.may_thin), key=_tokens)
        free = context - other_tokens - sum(map(_tokens, whole))
        is_thinned = any(len(one.layout.frames) < one.layout.wanted for one in others)
        # In a context that is nearly full, the answer must not squeeze the videos out.
        answer, usual = min(answer, free // 2), min(usual, free // 2)
        if sum(map(_tokens, others)) <= free - answer and not is_thinned:
            return planned
        # In coarse steps, so that the next question gets the same frames, and finds them cached.
        free, step = free - max(answer, usual), max(1, context // _STEPS)
        free = free // step * step or free
        for index, video in enumerate(others):  # what a short one leaves goes to the longer ones
            if _tokens(video) > (share := max(1, free // (len(others) - index))):
                video = planned[video.input.number - 1] = self._plan(video.input, share)
            free -= _tokens(video)
        return planned

    def cut(self, video: PlannedVideo, reservations: Reservations) -> list[PlacedImage]:
        """One for each group of frames."""
        with self._lock:
            groups = self._recent.get(video.key)
        if groups is None:
            pieces: Iterator[Piece] = self._in_calls(self._work.cut_frames, video, reservations)
            groups, start = [], 0
            for plan in (group.plan for group in video.groups):
                own = [*islice(pieces, len(plan.pieces))]
                groups.append(placed(plan, plan_digest(plan), start, own))
                start += len(plan.token_ids)
            size = sum(piece.pixels.nbytes for group in groups for piece in group.pieces)
            with self._lock:
                self._recent.put(video.key, groups, size)
        return [replace(group, start=video.start + group.start) for group in groups]

    def thumbnails(self, video: PlannedVideo, reservations: Reservations) -> dict[int, bytes]:
        """JPEGs of what `cut` would decode, by the frames' numbers. It fails on the same files."""
        numbers = (number for frames in _calls(video) for number in frames.numbers)
        jpegs = self._in_calls(self._work.preview_frames, video, reservations)
        return dict(zip(numbers, jpegs, strict=True))

    def _plan(self, video: VideoInput, tokens: int) -> PlannedVideo:
        key = video.source.digest + settings_digest(video.options, video.background, tokens)
        with self._lock:
            layout = self._layouts.get(key)
        if layout is None:
            room = replace(self._room, tokens=tokens)
            layout = self._work.inspect_video(video.source, video.number, video.options, room)
            with self._lock:
                self._layouts.put(key, layout, layout.tokens * _LAYOUT_BYTES_PER_TOKEN)
        return PlannedVideo(video, layout, key)

    def _check_is_whole(self, video: PlannedVideo) -> None:
        if (fitting := len(video.layout.frames)) < video.layout.wanted:
            raise ContextOverflow(
                f"This model's maximum context length is {self._context} tokens, so the prompt is "
                f"too long: of the {video.layout.wanted} frames of video {video.input.number}, "
                f"at most {fitting} fit. Lower num_frames, or leave it out.",
                "mm_processor_kwargs",
            )

    def _in_calls(
        self,
        method: Callable[[VideoSource, int, Frames], list[T]],
        video: PlannedVideo,
        reservations: Reservations,
    ) -> Iterator[T]:
        bound = partial(method, video.input.source, video.input.number)

        def call(frames: Frames) -> list[T]:
            with reservations.using(self._decoding, _DECODER_FRAMES * frames.frame_pixels):
                return bound(frames)

        if (parallel := self._work.parallel_calls) == 1:
            return chain(*map(call, _calls(video)))
        with ThreadPoolExecutor(parallel, "mmcore-video") as threads:
            return chain(*threads.map(call, _calls(video)))


def _calls(video: PlannedVideo) -> list[Frames]:
    groups, pixels = video.groups, video.layout.video.width * video.layout.video.height
    most = int(_CALL_PIXELS / pixels / max(len(group.frames) for group in groups))
    size = max(1, min(_CALL_GROUPS, most))
    parts = (groups[first : first + size] for first in range(0, len(groups), size))
    return [Frames(part, video.input.background, pixels) for part in parts]


def _tokens(video: PlannedVideo) -> int:
    return video.layout.tokens
