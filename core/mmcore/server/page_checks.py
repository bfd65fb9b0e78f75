"""The playground's own routes, which try a file, a video or a schema before a question does."""

from __future__ import annotations

import base64
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any

from fastapi import FastAPI, Response
from pydantic import Field

from mmcore.family.video_budget import evenly
from mmcore.inputs.formats import format_of
from mmcore.inputs.video.animation import may_be_animated
from mmcore.inputs.video_files import video_type_of_url
from mmcore.inputs.video_pipeline import PlannedVideo
from mmcore.sampling_params import SamplingParams
from mmcore.server.formats import FormatFields
from mmcore.server.generation import RouteContext
from mmcore.server.page import describe_videos
from mmcore.server.protocol import ChatBody, ModelBody
from mmcore.server.transport import Json, json_response
from mmcore.tokenizing.base import ChatOptions

_MOST_THUMBNAILS, _MOST_THUMBNAIL_BYTES = 32, 768 << 10  # of one video


class FileBody(ModelBody):
    filename: str
    file_data: str


class VideosBody(ChatBody):
    first_video: Annotated[int, Field(ge=0)] = 0  # earlier ones only take up their room


class SchemaBody(ModelBody, FormatFields):
    pass


def add_checks(app: FastAPI, endpoint: Callable[..., Any]) -> None:
    """`endpoint` puts a handler under the limits that every request has."""
    app.post("/playground/file", include_in_schema=False)(endpoint(FileBody, _describe_file))
    app.post("/playground/videos", include_in_schema=False)(endpoint(VideosBody, _show_videos))
    app.post("/playground/schema", include_in_schema=False)(endpoint(SchemaBody, _check_schema))


def _describe_file(route: RouteContext, body: FileBody) -> Response:
    """A video is only recognised here, so its first bytes are enough."""
    if media_type := video_type_of_url(body.file_data, body.filename):
        return json_response({"video": media_type, "pages": 0})
    frontend = route.client.frontend
    part = {"type": "file", "filename": body.filename, "file_data": body.file_data}
    first, *others = frontend.prompts.from_messages(
        [{"role": "user", "content": [part]}], ChatOptions(), reservations=route.reservations
    ).images
    thumbnail = frontend.images.thumbnail(first, route.reservations)
    for page in others:  # only decoding a page shows that it is damaged
        frontend.images.thumbnail(page, route.reservations)
    return json_response(
        {
            "format": format_of(first.source.data),
            "pages": 1 + len(others),
            "thumbnail": _jpeg_url(thumbnail),
            "may_be_animated": may_be_animated(first.source.data),
        }
    )


def _jpeg_url(jpeg: bytes) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"


def _show_videos(route: RouteContext, body: VideosBody) -> Response:
    """What the same chat would take from its videos, with some of those frames."""
    prompts = route.client.frontend.prompts
    prompt = prompts.from_messages(
        body.messages,
        body.chat_options(prompts),
        body.image_settings,
        route.reservations,
        body.background,
        video_decoding=body.media_io_kwargs.video,
        max_tokens=body.token_limit,
    )
    videos = [*zip(prompt.videos, describe_videos(prompt), strict=True)][body.first_video :]
    shown = [{**cost, "thumbnails": _thumbnails(route, video)} for video, cost in videos]
    return json_response({"videos": shown})


def _thumbnails(route: RouteContext, video: PlannedVideo) -> list[Json]:
    """Evenly spaced among the frames that were taken. The others are not decoded."""
    layout = video.layout
    numbers = evenly(sorted(set(layout.frames)), _MOST_THUMBNAILS)
    groups = [replace(video.groups[0], frames=[number]) for number in numbers]
    part = replace(video, layout=replace(layout, plan=replace(layout.plan, groups=groups)))
    jpegs = route.client.frontend.videos.thumbnails(part, route.reservations)
    count = _MOST_THUMBNAIL_BYTES // max(map(len, jpegs.values()))
    return [
        {"time": number / layout.video.fps, "url": _jpeg_url(jpegs[number])}
        for number in evenly(numbers, count)
    ]


def _check_schema(route: RouteContext, body: SchemaBody) -> Response:
    params = SamplingParams(structured_outputs=body.structure())
    route.client.frontend.admission.grammars.constrain(params, name=body.structure_field)
    return json_response({})
