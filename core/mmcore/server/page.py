"""Serves the playground's static files, and describes the images that it draws tiles over."""

from __future__ import annotations

from pathlib import Path

from fastapi import FastAPI, Request, Response

from mmcore.inputs.prompts import Prompt
from mmcore.server.transport import Json

# Not `mimetypes`: it follows the system's settings, and browsers refuse a module of the wrong type.
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_FILES = {
    "/" if file.name == "index.html" else f"/playground/{file.name}": file
    for file in Path(__file__).with_name("playground").glob("[!.]*")
    if file.suffix in _MEDIA_TYPES
}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'self'",
    "require-trusted-types-for 'script'",  # the browser itself refuses to parse a string as HTML
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # a link in an answer must not be looked up unasked
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # an upgrade must not leave a mix of old and new modules
}

PAGE_PATHS = frozenset(_FILES)  # what a browser loads by itself, without a Bearer header


def add_playground(app: FastAPI) -> None:
    for path, file in _FILES.items():
        _add_file(app, path, file)


def _add_file(app: FastAPI, path: str, file: Path) -> None:
    def send(_: Request) -> Response:
        return Response(file.read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES[file.suffix])

    app.add_route(path, send, include_in_schema=False)


def describe_images(prompt: Prompt) -> list[Json]:
    """What each image or PDF page costs, in the prompt's order."""
    return [
        {
            "tokens": len(plan.token_ids),
            "cross_attention_tokens": plan.cross_rows,
            "columns": plan.grid[0],
            "rows": plan.grid[1],
        }
        for plan in (image.plan for image in prompt.images)
    ]


def describe_videos(prompt: Prompt) -> list[Json]:
    """What each video costs, and the times of the frames that were taken, in seconds."""
    return [
        {**vars(v.usage), "timestamps": [frame / v.layout.video.fps for frame in v.layout.frames]}
        for v in prompt.videos
    ]
