"""Image work in child processes, where a crash or a hang costs one request."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from mmcore.args import EngineArgs
from mmcore.child_process import (
    KILLS_TO_BLAME,
    ChildUnavailable,
    OutOfDescriptors,
    describe_exit,
    ended_from_outside,
    retry_while_unavailable,
    send_setup,
    start_child,
    wait_until_ready,
)
from mmcore.errors import EngineError
from mmcore.family import Family
from mmcore.family.video_budget import VideoLayout, VideoRoom
from mmcore.inputs.documents import Document, HashedFile, hashed, title
from mmcore.inputs.image_work import ImageInfo, LocalImageWork
from mmcore.inputs.video import VideoSource
from mmcore.inputs.video_work import Frames
from mmcore.lru import LRUCache
from mmcore.machine import available_memory, usable_cores
from mmcore.plugin import ImageOptions, VideoOptions
from mmcore.step import Piece

_LEAST_SECONDS = 10  # a plugin may import torch for its first image
_PIXELS_PER_SECOND = 2e6  # far slower than any decoder
_DECODED_PER_FRAME = 10  # a video's frame is reached through those after its key frame
_SLOW_SECONDS = 1.0
_ACKNOWLEDGE_SECONDS = 2.0
_LARGE_PIXELS = 2e6
_MOST_PARALLEL_CALLS = 4  # for one video; each such worker has a decoder of its own
_MOST_WORKERS = 16
_MOST_BESIDE_GPUS = 64
_WORKER_BYTES = 1 << 30  # of free memory for each; it takes about a fifth of that
_READY_PER_GPU = 2
_SPARES = 4  # started only while every worker is held up by something slow
_SEND_BUFFER_BYTES = 1 << 20  # so that a photo takes few writes; the system may grant less
_KEPT_FILES = 256  # by each worker, between the calls that plan an image and cut it
_KEPT_BYTES = 64 << 20  # or the last file, if that is more
_KEPT_SECONDS = 10.0  # by then its client has probably left, or another worker has cut it


@dataclass(frozen=True)
class ImageCall:
    """A call of one of LocalImageWork's methods."""

    method: str
    file: HashedFile  # without its bytes, if the worker has kept them
    arguments: Sequence[Any]
    forget: Sequence[bytes]  # digests of files that the worker need not keep after this call
    share_pixels: bool


def subject_of(method: str, source: Any, arguments: Sequence[Any]) -> str:
    """What begins a message about a call."""
    is_video = method in ("inspect_video", "cut_frames", "preview_frames")
    return f"Video {arguments[0]}" if is_video else title(source, *arguments[:1])


class _Use(NamedTuple):
    since: float
    large: bool


class _LostWhileIdle(Exception):
    """The worker did not acknowledge a call, so the image is not to blame."""


class _Worker:
    def __init__(self, args: EngineArgs, family: Family) -> None:
        self.process, self._channel = start_child("mmcore.processes.image_main", _SEND_BUFFER_BYTES)
        send_setup(self._channel, (args, family.source))
        # The files that it has kept, and when each was last used.
        self.files: LRUCache[bytes, float] = LRUCache(_KEPT_FILES, _KEPT_BYTES)
        self.has_idled = False  # not if it was started for the call that it is given
        self.ready = False

    def call(self, method: str, arguments: tuple[Any, ...], seconds: float) -> Any:
        file, rest = hashed(arguments[0]), arguments[1:]
        try:
            call = self._call_for(method, file, rest, share_pixels=method.startswith("cut"))
            self._send(call, _ACKNOWLEDGE_SECONDS if self.has_idled else seconds)
        except (EOFError, TimeoutError):
            if self.has_idled:
                raise _LostWhileIdle from None
            raise
        try:
            return self._channel.receive(seconds)
        except OutOfDescriptors:
            self._send(self._call_for(method, file, rest, share_pixels=False), seconds)
            return self._channel.receive(seconds)

    def _call_for(
        self, method: str, file: HashedFile, arguments: Sequence[Any], *, share_pixels: bool
    ) -> ImageCall:
        """Notes which files the worker will have after it."""
        sent = replace(file, data=b"") if file.digest in self.files else file
        now = time.monotonic()
        if method == "cut" and not isinstance(file, Document):  # a document has more pages
            self.files.discard(file.digest)
            forget = [file.digest]
        else:
            forget = self.files.put(file.digest, now, min(len(file.data), _KEPT_BYTES))
        forget += self.files.evict_while(lambda used: now - used > _KEPT_SECONDS)
        return ImageCall(method, sent, arguments, forget, share_pixels)

    def _send(self, call: ImageCall, seconds: float) -> None:
        """Returns once the worker has acknowledged it."""
        if not self.ready:
            wait_until_ready(self.process, self._channel)
            self.ready = True
        self._channel.send(call, seconds)
        self._channel.receive(seconds)


class ImageWorkers:
    """Only files go to a worker. An image that the caller has opened is the caller's own."""

    def __init__(self, args: EngineArgs, family: Family, *, start: bool = True) -> None:
        self._args, self._family = args, family
        self._local = LocalImageWork(args, family)
        self._max_workers = max(1, min(_MOST_WORKERS, usable_cores() // 2))
        self._idle: list[_Worker] = []
        self._busy: dict[_Worker, _Use] = {}
        self._line: dict[object, bool] = {}  # waiting calls, and whether each is large
        self._changed = threading.Condition()
        self._stopped = False
        self._start_failed = False  # for the last call that ended
        if start:
            self.start()

    def start(self) -> None:
        """Has a worker get ready ahead of the first image."""
        with self._changed:
            if self._family.takes_images and not (self._idle or self._busy):
                self._idle.append(_Worker(self._args, self._family))

    def serve_gpus(self, count: int) -> None:
        """Engines on GPUs take a core each, as does the frontend. The workers may have the rest."""
        cores, memory = usable_cores() - count - 1, available_memory() // _WORKER_BYTES
        with self._changed:
            self._max_workers = max(self._max_workers, min(_MOST_BESIDE_GPUS, cores, memory))
            ready = min(self._max_workers, _READY_PER_GPU * count) * self._family.takes_images
            with suppress(ChildUnavailable):  # a call starts one if it finds none
                while len(self._idle) + len(self._busy) < ready:
                    self._idle.append(_Worker(self._args, self._family))

    def count_pages(self, document: Document) -> int:
        count: int = self._call("count_pages", 0, document)
        return count

    def inspect(self, source: Any, number: int, options: ImageOptions) -> ImageInfo:
        inspected: ImageInfo = self._call("inspect", 0, source, number, options)
        return inspected

    def cut(self, source: Any, number: int, inspected: ImageInfo) -> list[Piece]:
        pieces: list[Piece] = self._call("cut", inspected.pixels, source, number, inspected)
        return pieces

    def thumbnail(self, source: Any, number: int, inspected: ImageInfo) -> bytes:
        jpeg: bytes = self._call("thumbnail", inspected.pixels, source, number, inspected)
        return jpeg

    @property
    def parallel_calls(self) -> int:
        return max(1, min(_MOST_PARALLEL_CALLS, self._max_workers // 2))

    def inspect_video(
        self, source: VideoSource, number: int, options: VideoOptions, room: VideoRoom
    ) -> VideoLayout:
        layout: VideoLayout = self._call("inspect_video", 0, source, number, options, room)
        return layout

    def cut_frames(self, source: VideoSource, number: int, frames: Frames) -> list[Piece]:
        pieces: list[Piece] = self._call("cut_frames", _decoded(frames), source, number, frames)
        return pieces

    def preview_frames(self, source: VideoSource, number: int, frames: Frames) -> list[bytes]:
        jpegs: list[bytes] = self._call("preview_frames", _decoded(frames), source, number, frames)
        return jpegs

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            for worker in [*self._idle, *self._busy]:
                worker.process.kill()

    @retry_while_unavailable("An image worker")
    def _call(self, method: str, pixels: int, source: Any, *rest: Any) -> Any:
        if not isinstance(source := hashed(source), HashedFile):
            return getattr(self._local, method)(source, *rest)
        seconds = max(self._args.step_timeout, _LEAST_SECONDS) + pixels / _PIXELS_PER_SECOND
        large = pixels > _LARGE_PIXELS or (pixels > 0 and isinstance(source, Document))
        attempts = KILLS_TO_BLAME
        while attempts:
            worker = self._acquire(source.digest, large=large)
            try:
                reply = worker.call(method, (source, *rest), seconds)
            except _LostWhileIdle:
                worker.process.kill()
            except EOFError:
                status = worker.process.kill(grace=1)
                why = f"the process that was reading it {describe_exit(status)}"
                # After a crash, one more attempt shows whether this image was the cause.
                attempts = attempts - 1 if ended_from_outside(status) else min(attempts - 1, 1)
            except TimeoutError:
                suspended = worker.process.suspended
                worker.process.kill()
                if suspended:
                    raise ChildUnavailable("was stopped by a signal") from None
                why, attempts = f"it was not done after {seconds:.0f} s", 0
            except BaseException:  # such as Ctrl-C; its reply must not answer the next call
                worker.process.kill()
                raise
            else:
                if isinstance(reply, Exception):
                    raise reply
                return reply
            finally:
                self._release(worker)
        raise EngineError(f"{subject_of(method, source, rest)} could not be prepared: {why}.")

    def _acquire(self, digest: bytes = b"", *, large: bool = False) -> _Worker:
        """The one that has that file if it is idle, or else the one that was used last.

        A request makes few calls at a time, so calls that go in turn share the workers evenly.
        """
        with self._changed:
            self._line[ticket := object()] = large
            try:
                while not (self._stopped or self._next_in_line() is ticket):
                    self._changed.wait(_SLOW_SECONDS / 2)
            finally:
                del self._line[ticket]
                self._changed.notify_all()
            if self._stopped:
                raise EngineError("The engine has been shut down.")
            worker = self._idle_or_new(digest, large=large)
            self._busy[worker] = _Use(time.monotonic(), large)
            return worker

    def _idle_or_new(self, digest: bytes, *, large: bool) -> _Worker:
        """A large call leaves the last idle worker to the small ones, and waits for a new one.

        Starting a worker beside that call instead would take a core from the engine.
        """
        takes_the_last = len(self._idle) == 1 and len(self._busy) + 1 == self._max_workers
        if large and takes_the_last and not self._start_failed:
            with suppress(ChildUnavailable):
                return _Worker(self._args, self._family)
        if not self._idle:
            return _Worker(self._args, self._family)
        worker = max(reversed(self._idle), key=lambda idle: digest in idle.files)
        self._idle.remove(worker)
        worker.has_idled = True
        return worker

    def _next_in_line(self) -> object:
        """Beside a large image there is one more worker, which only small ones may use."""
        uses = self._busy.values()
        all_slow = all(time.monotonic() - use.since > _SLOW_SECONDS for use in uses)
        free = self._max_workers + (_SPARES if all_slow else 0) - len(uses)
        small_free = free + any(use.large for use in uses)
        for ticket, large in self._line.items():
            if (free if large else small_free) > 0:
                return ticket
        return None

    def _release(self, worker: _Worker) -> None:
        with self._changed:
            del self._busy[worker]
            self._start_failed = not worker.ready
            if worker.process.alive:
                self._idle.append(worker)
            self._changed.notify_all()


def _decoded(frames: Frames) -> int:
    """An estimate of the pixels."""
    return frames.frame_pixels * len(frames.numbers) * _DECODED_PER_FRAME
