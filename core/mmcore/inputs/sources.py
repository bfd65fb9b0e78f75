"""Fetches a conversation's images, and turns its files into pages, within the image limit."""

from __future__ import annotations

from dataclasses import replace

from mmcore.args import EngineArgs
from mmcore.errors import InvalidRequest
from mmcore.family import Family
from mmcore.inputs.budget import Reservations
from mmcore.inputs.formats import format_of, image_formats
from mmcore.inputs.image_pipeline import ImagePipeline
from mmcore.inputs.media import MediaLoader
from mmcore.inputs.messages import Conversation, ImageSource


class SourceLoader:
    def __init__(self, args: EngineArgs, family: Family, images: ImagePipeline) -> None:
        self._family, self._images = family, images
        self._image_limit = args.image_limit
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
