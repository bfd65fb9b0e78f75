"""A batch of files: a row for every image, page and video."""

from __future__ import annotations

import os
import sys
from collections.abc import AsyncGenerator, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from mmcore.api.client import EngineClient
from mmcore.batch.answerer import Answerer, Question, VideoFile
from mmcore.batch.concurrency import Work, run_all
from mmcore.batch.folders import FileSearch
from mmcore.batch.job import ReportRow, check_engine
from mmcore.batch.manifest import Manifest
from mmcore.batch.schema import fields_of
from mmcore.batch.tables import Csv, JsonLines, Row, Table, unique_headings
from mmcore.batch.videos import FRAME_COLUMNS, VideoPolicy
from mmcore.batch.work_list import Entry, WorkList
from mmcore.errors import EngineError, InvalidRequest, StartupError, drop_tracebacks
from mmcore.inputs.documents import Document
from mmcore.inputs.on_disk import FileOnDisk, in_place
from mmcore.inputs.video_files import is_animation, video_type

_ANSWER_COLUMNS = ("output", "finish_reason", "prompt_tokens", "completion_tokens", "error")
_LARGEST_FILE = 2 << 30  # of those that are read whole


class FilesJob:
    unit = "file"
    table: Table
    settings: dict[str, Any]

    def __init__(
        self,
        source: FileSearch | Manifest,
        question: Question,
        videos: VideoPolicy,
        *,
        as_csv: bool,
    ) -> None:
        self._source, self._question, self._videos = source, question, videos
        self._as_csv = as_csv
        self._own_prompts = isinstance(source, Manifest) and source.has_prompts
        if question.prompt is None and not self._own_prompts:
            raise StartupError('Give a prompt, such as --prompt "Describe this image."')

    def list_entries(self, work_list: WorkList) -> None:
        source, videos = self._source, self._videos
        is_search = isinstance(source, FileSearch)
        entries: Iterable[Entry] = (
            source if isinstance(source, FileSearch) else source.entries(self._question.prompt)
        )
        if videos.animations and videos.model_refusal:
            raise StartupError(f"Leave --animations-as-videos out, since {videos.model_refusal}.")
        skipped_videos, has_videos, self._has_images = 0, False, False
        for found in entries:
            if found.is_video and is_search and videos.why_skipped:
                skipped_videos += 1
                continue
            is_video = found.is_video or (videos.animations and _is_animation(found))
            has_videos |= is_video
            self._has_images |= not (is_video or found.problem)
            work_list.add(replace(found, is_video=is_video))
        if isinstance(source, FileSearch) and source.skipped:
            _note(f"Skipping {source.skipped:,} file(s) that are not images, PDFs or videos.")
        if skipped_videos:
            _note(f"Skipping {skipped_videos:,} video(s), since {videos.why_skipped}.")
        if not len(work_list):
            what = "" if skipped_videos else ", and no video"
            raise StartupError(
                f"No image or PDF was found in {source.root}{what}. Hidden files are skipped, and "
                f"a glob needs ** to enter folders."
            )
        if has_videos and not self._has_images and videos.model_refusal:
            raise StartupError(
                f"Every file is a video, but {videos.model_refusal}. Choose a --model with video."
            )
        self._lay_out(has_videos)

    def _lay_out(self, has_videos: bool) -> None:
        source, question = self._source, self._question
        about_videos = self._videos.settings(has_videos)
        frames = FRAME_COLUMNS if about_videos["frame_columns"] else ()
        inputs = ["file", "page", "pages", *frames, *["prompt"] * self._own_prompts]
        kept = source.kept_headings if isinstance(source, Manifest) else []
        self._kept = unique_headings(kept, [*inputs, "prompt", *_ANSWER_COLUMNS, "text"], "input")
        self._columns = [*inputs, *self._kept, *_ANSWER_COLUMNS]
        fields = fields_of(question.schema or {})
        self.table = Csv(self._columns, fields, self._kept) if self._as_csv else JsonLines()
        if has_videos and self._as_csv and not frames:
            _note("The output was begun without videos, so it has no column for their frames.")
        self.settings = {
            "folder": os.path.realpath(source.root),
            "prompt": question.prompt,
            "schema": question.schema,
            "detail": "low" if question.low_detail else "high",
            "skip_special_tokens": question.skip_special_tokens,
            "keep_columns": kept,
            **about_videos,
            **question.video_rates,
        }

    def mark_done(self, row: Row, work_list: WorkList) -> None:
        prompt = row.get("prompt", "") if "prompt" in self._columns else ""
        entry = Entry(row["file"], prompt, kept=tuple(row[name] for name in self._kept))
        work_list.mark_done(entry, int(row["page"] or 0), int(row["pages"] or 0))

    async def run(self, client: EngineClient, work_list: WorkList, report: ReportRow) -> None:
        answerer = Answerer(client, self._question, has_images=self._has_images)

        def write(entry: Entry, page: int | None, pages: int | None, answer: Row) -> None:
            check_engine(client)
            row = {"file": entry.name, "page": page, "pages": pages, "prompt": entry.variant}
            row = {name: row.get(name) for name in self._columns} | answer
            row |= zip(self._kept, entry.kept, strict=True)
            report(row, 1 / (pages or 1))

        async def ask(entry: Entry, name: str, image: bytes | Document, pages: int | None) -> None:
            page = image.page if isinstance(image, Document) else None
            answer = answerer.answer(name, image, entry.variant)
            del image  # so that the file is let go as soon as it is decoded
            write(entry, page, pages, await answer)

        async def ask_video(entry: Entry, name: str) -> None:
            video = VideoFile(partial(_open_video, entry))
            write(entry, None, None, await answerer.answer(name, video, entry.variant))

        async def tasks() -> AsyncGenerator[Work, None]:
            for entry in work_list.unfinished(by_name=isinstance(self._source, FileSearch)):
                if entry.is_video:  # it is read only once there is room for it
                    yield ask_video(entry, await answerer.reserve_video(_size(entry)))
                    continue
                try:
                    data = await client.in_thread(_read, entry)
                    opening = client.frontend.images.open_file
                    document, count = await client.in_thread(opening, data, "the file")
                except (InvalidRequest, EngineError) as error:
                    drop_tracebacks(error)
                    write(entry, None, None, {"error": str(error)})
                    continue
                if video_type(data):  # named like an image
                    del data
                    yield ask_video(entry, await answerer.reserve_video(_size(entry)))
                    continue
                if document is None:
                    yield ask(entry, await answerer.reserve(len(data)), data, None)
                    continue
                for page in range(1, count + 1):
                    if work_list.is_done(entry, page):
                        report(None, 1 / count)
                    else:
                        name = await answerer.reserve(len(data) // count)
                        yield ask(entry, name, document.at(page), count)

        await run_all(tasks(), answerer.concurrency)


def _note(text: str) -> None:
    print(text, file=sys.stderr)


def _is_animation(entry: Entry) -> bool:
    return os.path.isfile(entry.path) and is_animation(Path(entry.path))


def _size(entry: Entry) -> int:
    try:
        return os.path.getsize(entry.path)
    except OSError:  # reading it will say why
        return 0


def _open_video(entry: Entry) -> bytes | FileOnDisk:
    with suppress(OSError):  # reading it will say why
        if (
            not entry.problem
            and os.path.isfile(entry.path)
            and (file := in_place(Path(entry.path)))
        ):
            return file
    return _read(entry)


def _read(entry: Entry) -> bytes:
    if entry.problem:
        raise InvalidRequest(entry.problem)
    path = Path(entry.path)
    try:
        size = path.stat().st_size
        if not path.is_file():
            raise InvalidRequest("This is a pipe or a device, not a file.")
        if size > _LARGEST_FILE:
            raise InvalidRequest(f"The file is larger than {_LARGEST_FILE >> 30} GiB. Split it.")
        return path.read_bytes()
    except OSError as error:
        raise InvalidRequest(f"The file cannot be read: {error.strerror}.") from None
