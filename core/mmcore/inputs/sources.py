"""Fetches a conversation's images and videos, and turns its files into pages, within the limits."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mmcore.args import EngineArgs
from mmcore.errors import InvalidRequest
from mmcore.family import Family
from mmcore.family.video_budget import MOST_FRAMES
from mmcore.inputs.budget import Reservations
from mmcore.inputs.formats import format_of, image_formats
from mmcore.inputs.image_pipeline import ImagePipeline
from mmcore.inputs.media import MediaLoader
from mmcore.inputs.messages import Conversation, ImageSource
from mmcore.inputs.video import VideoSource, video_source

JPEG_FRAMES = "data:video/jpeg;base64,"  # vLLM's form: the frames follow, with commas between
_ABOUT_FRAMES = ("fps", "frames_indices", "total_num_frames", "duration", "do_sample_frames")


class SourceLoader:
    def __init__(self, args: EngineArgs, family: Family, images: ImagePipeline) -> None:
        self._family, self._images = family, images
        self._image_limit, self._video_limit = args.image_limit, args.video_limit
        self._media = MediaLoader(args)

    def with_files_opened(
        self, conversation: Conversation, reservations: Reservations
    ) -> Conversation:
        """Pages are counted against the image limit here, before any is measured or rendered."""
        pages, total = [], len(conversation.images)
        for source in conversation.images:
            if source.file_name is None:
                pages.append([source])
                continue
            reservations.check()
            data = self._file_data(source, reservations)
            document, count = self._images.open_file(data, f"the file {source.file_name}")
            total += count - 1
            self.check_count(total, f", counting {count} page(s) of the file {source.file_name}")
            own = [document.at(page + 1) for page in range(count)] if document else [data]
            pages.append([ImageSource(page, source.low_detail) for page in own])
        return conversation.with_pages(pages)

    def _file_data(self, source: ImageSource, reservations: Reservations) -> bytes:
        data, name = source.content, f"The file {source.file_name}"
        loaded: bytes = (
            self._media.load_file(data, name, reservations) if isinstance(data, str) else data
        )
        if not format_of(loaded):
            raise InvalidRequest(
                f"{name} is {'neither a PDF nor an image' if loaded else 'empty'}. Send text in a "
                f"text part, and files as one of: PDF, {', '.join(image_formats())}.",
                "messages",
            )
        return loaded

    def loaded(self, sources: list[ImageSource], reservations: Reservations) -> list[ImageSource]:
        urls = {n: s.content for n, s in enumerate(sources, 1) if isinstance(s.content, str)}
        files = self._media.load_images(urls, reservations)
        return [replace(s, content=files.get(n, s.content)) for n, s in enumerate(sources, 1)]

    def load_video(
        self, content: Any, number: int, decoding: Mapping[str, Any], reservations: Reservations
    ) -> VideoSource:
        """`decoding` is the `video` of `media_io_kwargs`, which describes a sequence of JPEGs."""
        name = f"Video {number}"
        if isinstance(content, str) and (urls := jpeg_frame_urls(content, MOST_FRAMES)):
            about = {key: decoding[key] for key in _ABOUT_FRAMES if key in decoding}
            about = {"do_sample_frames": False, **about}
            content = self._load_frames(urls, name, reservations), about
        elif isinstance(content, str):
            content = self._media.load_video(content, name, reservations)
        elif is_list_of_urls(content):
            content = self._load_frames(content, name, reservations)
        return video_source(content, number)

    def _load_frames(self, urls: list[str], name: str, reservations: Reservations) -> list[bytes]:
        if len(urls) > MOST_FRAMES:
            raise InvalidRequest(
                f"{name} has over {MOST_FRAMES} frames. Send fewer, or a video file.", "messages"
            )
        return self._media.load_frames(named_frames(name, urls), reservations)

    def check_videos(self, count: int) -> None:
        if count and self._family.claim.video_marker is None:
            raise InvalidRequest(
                f"{self._family.checkpoint.name} takes no video in mmcore, whose plugin for it is "
                f"{self._family.claim.family}. Send frames as images, or serve a model with video.",
                "messages",
            )
        if count > self._video_limit:
            raise InvalidRequest(
                f"The request has {count} video(s), but at most {self._video_limit} are allowed. "
                f"Send fewer, or restart with --limit-mm-per-prompt video={count}.",
                "messages",
            )

    def check_count(self, count: int, pages: str = "") -> None:
        if count and self._family.claim.image_marker is None:
            raise InvalidRequest(
                f"{self._family.checkpoint.name} is a text-only model. Leave the images out, or "
                f"serve a vision-language model."
            )
        if count > self._image_limit:
            raise InvalidRequest(
                f"The request has {count} images{pages}, but at most {self._image_limit} are "
                f"allowed. Send fewer, or restart with --limit-mm-per-prompt image={count}."
            )


def is_list_of_urls(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(one, str) for one in value)


def jpeg_frame_urls(url: str, most_splits: int = -1) -> list[str]:
    """A URL for each frame of a sequence of JPEGs. Empty for any other URL."""
    start = len(JPEG_FRAMES)
    if url[:start].lower() != JPEG_FRAMES:
        return []
    return [f"data:;base64,{frame}" for frame in url[start:].split(",", most_splits)]


def named_frames(video: str, urls: list[str]) -> dict[str, str]:
    """Each under the name that a refusal gives it."""
    return {f"{video}'s frame {number}": url for number, url in enumerate(urls, 1)}
