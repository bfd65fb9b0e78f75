"""Tells a video from the other files that a user may hand over, without decoding it."""

from __future__ import annotations

import base64
import io
import re
from pathlib import Path

from PIL import Image

from mmcore.inputs.formats import HEAD_BYTES, format_of

# Not .ts and .mts, which are TypeScript as often. Their content tells.
VIDEO_SUFFIX = re.compile(
    r"\.(mp4|m4v|mov|qt|webm|mkv|avi|mpe?g|m2ts|vob|flv|ogv|wmv|3gp|3g2)$", re.IGNORECASE
)

_SOUND_SUFFIX = re.compile(r"\.(m4[abpr]|aac|3ga|mka|weba|opus)$", re.IGNORECASE)
_ANIMATED_FORMATS = ("GIF", "WEBP", "PNG")
_SIGNATURES = {
    "video/quicktime": rb".{4}(ftypqt  |moov|mdat|wide)",
    "video/mp4": rb".{4}ftyp(iso|mp4|mmp4|avc1|M4V|f4v|3g[p2]|MSNV|XAVC|dash)",
    "video/webm": rb"\x1a\x45\xdf\xa3.{0,64}webm",
    "video/x-matroska": rb"\x1a\x45\xdf\xa3",
    "video/x-msvideo": rb"RIFF.{4}AVI ",
    "video/mp2t": rb"(G.{187}){4}|(.{4}G.{187}){4}",
    "video/mpeg": rb"\0\0\x01\xba",
    "video/x-flv": rb"FLV\x01",
    "video/ogg": rb"OggS.*\x80theora",
}


def video_type(data: bytes, name: str = "") -> str | None:
    """The media type of a video file, from its first bytes or else its name.

    A damaged video may have only its name left. An image is none, whatever its name.
    """
    head = data[:HEAD_BYTES]
    if format_of(head) or _SOUND_SUFFIX.search(name):
        return None
    if b"\0" in head:  # a text may happen to spell a signature
        for media_type, signature in _SIGNATURES.items():
            if re.match(signature, head, re.DOTALL):
                return media_type
    suffix = VIDEO_SUFFIX.search(name)
    return f"video/{suffix[1].lower()}" if suffix else None


def video_type_of_url(url: str, name: str = "") -> str | None:
    """Likewise for a URL or bare base64. Nothing is fetched, so an address tells by its ending."""
    if stated := re.match(r"(?i)data:(video/[\w.+-]{0,64})", url):
        return stated[1]
    if re.match(r"(?i)(https?|file):", url):
        return video_type(b"", name) or video_type(b"", re.split(r"[?#]", url, maxsplit=1)[0])
    try:
        head = base64.b64decode(url[: 2 * HEAD_BYTES].split(",", 1)[-1][:HEAD_BYTES])
    except ValueError:  # reading the whole file will say what is wrong
        return None
    return video_type(head, name)


def is_animation(file: bytes | Path) -> bool:
    """Whether it is an image with several frames. It parses the file, so not for a server."""
    try:
        source = io.BytesIO(file) if isinstance(file, bytes) else file
        with Image.open(source, formats=_ANIMATED_FORMATS) as image:
            return bool(getattr(image, "is_animated", False))
    except Exception:  # of many kinds; reading it as an image will say what is wrong
        return False
