"""Turns a path or a URL into a message's part, by what the file holds."""

from __future__ import annotations

import base64
import re
from pathlib import Path
from typing import Any

from mmcore.inputs.formats import PAGED_FORMATS, format_of, image_formats
from mmcore.inputs.video_files import VIDEO_SUFFIX, is_animation, video_type

Part = dict[str, Any]

_STILL_SUFFIX = re.compile(r"\.(pdf|jpe?g|bmp|tiff?|hei[cf])$", re.IGNORECASE)


def read_part(name: str, as_video: bool, detail: str | None) -> Part:
    """`as_video` decides only for an animation, or a URL whose ending does not tell.

    Raises ValueError with a message for the user.
    """
    extras = {"detail": detail} if detail else {}
    if re.match(r"(?i)https?://", name):
        url, path = name, re.split(r"[?#]", name)[0]
        if VIDEO_SUFFIX.search(path) or (as_video and not _STILL_SUFFIX.search(path)):
            return {"type": "video_url", "video_url": {"url": url, **extras}}
        has_pages = bool(re.search(r"(?i)\.pdf($|[?#])", name))
    else:
        data = _read(name)
        kind = format_of(data)
        if is_animation(data) if as_video and kind else video_type(data, name):
            return {"type": "video", "video": data, **extras}  # too large to encode for nothing
        if not kind:
            if as_video and data:  # the decoder knows more formats, and says what else this is
                return {"type": "video", "video": data, **extras}
            raise ValueError(
                f"{name} is neither an image nor a PDF nor a video. Give one of: "
                f"{', '.join(image_formats())}, PDF, or a video such as MP4."
            )
        url, has_pages = _data_url(data), kind in PAGED_FORMATS
    if has_pages:
        shown = Path(name).name.encode(errors="replace").decode()
        return {"type": "file", "file": {"file_data": url, "filename": shown, **extras}}
    return {"type": "image_url", "image_url": {"url": url, **extras}}


def video_fields(part: Part) -> Part | None:
    """Where a video's own settings go. None if the part is no video."""
    return part if part["type"] == "video" else part.get("video_url")


def for_a_server(part: Part) -> Part:
    """A video that is held as bytes becomes a data URL."""
    if part["type"] != "video":
        return part
    extras = {key: value for key, value in part.items() if key not in ("type", "video")}
    return {"type": "video_url", "video_url": {"url": _data_url(part["video"]), **extras}}


def _read(name: str) -> bytes:
    try:
        return Path(name).expanduser().read_bytes()
    except (OSError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} cannot be read: {getattr(error, 'strerror', error)}.") from None


def _data_url(data: bytes) -> str:
    if kind := format_of(data):
        media_type = "application/pdf" if kind == "PDF" else f"image/{kind.lower()}"
    else:
        media_type = video_type(data) or "application/octet-stream"
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
