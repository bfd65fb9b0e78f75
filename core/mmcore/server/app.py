"""The routes."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from mmcore.api.client import EngineClient
from mmcore.args import ServerArgs
from mmcore.errors import InvalidRequest
from mmcore.inputs.adapters import LoRARequest
from mmcore.inputs.budget import Reservations
from mmcore.inputs.download_loop import server_loop
from mmcore.server.chat import ChatGeneration
from mmcore.server.completions import CompletionGeneration
from mmcore.server.generation import Generation, RouteContext
from mmcore.server.guard import AuthMiddleware, Limits
from mmcore.server.metrics import Metrics
from mmcore.server.origins import open_to
from mmcore.server.page import add_playground, describe_images, describe_videos
from mmcore.server.page_checks import add_checks
from mmcore.server.protocol import ChatBody, CompletionBody, DetokenizeBody, ModelBody, TokenizeBody
from mmcore.server.request_id import RequestIdMiddleware
from mmcore.server.request_log import CLIENT_CLOSED, RequestLog
from mmcore.server.root_path import RootPathMiddleware, read_root_path
from mmcore.server.translations.counting import count_input_tokens, count_tokens
from mmcore.server.translations.messages import MessagesReply
from mmcore.server.translations.messages_body import CountTokensBody, MessagesBody
from mmcore.server.translations.reply import Reply
from mmcore.server.translations.responses import ResponsesReply
from mmcore.server.translations.responses_body import ResponsesBody
from mmcore.server.transport import (
    ApiError,
    Json,
    error_response,
    json_response,
    parse_body,
    unless_disconnected,
)
from mmcore.version import __version__

B = TypeVar("B", bound=ModelBody)
Prepared = Generation | Reply | Response


class Routes:
    def __init__(self, client: EngineClient, args: ServerArgs) -> None:
        self._client, self._frontend, self._args = client, client.frontend, args
        self._names = args.served_model_name or [client.frontend.family.source.name]
        self._adapters = {module.name: module for module in client.args._named_adapters}
        self._limits = Limits(args)
        self._started = int(time.time())
        self.statistics = Metrics(client, self._names[0])

    def endpoint(self, shape: type[B], handle: Callable[[RouteContext, B], Prepared]) -> Any:
        """Parsing and `handle` run in a thread, so that a large request holds no stream up."""

        def prepare(raw: list[bytes], reservations: Reservations) -> Prepared:
            body = parse_body(raw, shape, self._args.max_json_depth)
            self._check_model(body.model)
            body.refuse_unsupported()
            model = body.model or self._names[0]
            adapter = LoRARequest(model, 1) if model in self._adapters else None
            route = RouteContext(self._client, self._limits, reservations, model, adapter)
            return handle(route, body)

        async def answer(raw: list[bytes], reservations: Reservations) -> Response:
            if self._client.failure:
                raise ApiError(503, self._client.failure, "engine_unavailable")
            self._limits.join_queue(reservations)
            server_loop.set(asyncio.get_running_loop())
            prepared = await self._client.in_thread(prepare, raw, reservations)
            return prepared if isinstance(prepared, Response) else await prepared.respond()

        async def route(request: Request) -> Response:
            reservations = request.state.reservations
            try:
                work = answer(await self._limits.read_body(request, reservations), reservations)
                response = await unless_disconnected(request.receive, work)
                return response or Response(None, CLIENT_CLOSED)
            except ClientDisconnect:
                return Response(None, CLIENT_CLOSED)
            except Exception as error:
                return error_response(error, request.scope["path"])

        return route

    def tokenize(self, route: RouteContext, body: TokenizeBody) -> Response:
        prompts, tokenizer = self._frontend.prompts, self._frontend.family.tokenizer
        if (body.prompt is None) == (body.messages is None):
            raise InvalidRequest("Give either prompt or messages.", "prompt")
        if body.messages is None:
            prompt = prompts.from_input(
                body.prompt, route.reservations, add_special_tokens=body.add_special_tokens
            )
        else:
            prompt = prompts.from_messages(
                body.messages,
                body.chat_options(prompts),
                body.image_settings,
                route.reservations,
                video_decoding=body.media_io_kwargs.video,
            )
        ids = prompt.token_ids
        texts = (tokenizer.token_bytes(token).decode(errors="replace") for token in ids)
        return json_response(
            {
                "count": len(ids),
                "max_model_len": self._frontend.worker_info.capacity.context,
                "tokens": ids,
                "token_strs": list(texts) if body.return_token_strs else None,
                "images": describe_images(prompt),
                **({"videos": describe_videos(prompt)} if prompt.videos else {}),
            }
        )

    def detokenize(self, _: RouteContext, body: DetokenizeBody) -> Response:
        self._frontend.admission.check_token_ids("tokens", body.tokens)
        return json_response({"prompt": self._frontend.family.tokenizer.decode(body.tokens)})

    async def models(self) -> Response:
        names = [*self._names, *self._adapters]
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return json_response({"object": "list", "data": [*map(self._card, names)], **page})

    async def model(self, name: str) -> Response:
        self._check_model(name)
        return json_response(self._card(name))

    async def health(self) -> Response:
        if unhealthy_reason := self._client.unhealthy_reason:
            raise ApiError(503, unhealthy_reason, "engine_unavailable")
        return Response()

    async def load(self) -> Response:
        replicas, requests = self._client.pool.replicas, self._client.dispatcher.requests
        loads = [replica.load for replica in replicas]
        return json_response(
            {
                "server_load": self._limits.queue.used,
                "kv_blocks": sum(load.kv_blocks for load in loads),
                "piece_rows": sum(load.piece_rows for load in loads),
                "replicas": [requests.count_on(replica.number) for replica in replicas],
            }
        )

    async def metrics(self) -> Response:
        text = await self._client.in_thread(self.statistics.render)
        return Response(text, media_type=self.statistics.media_type)

    async def version(self) -> Response:
        worker = self._frontend.worker_info
        return json_response(
            {
                "version": __version__,
                "family": self._frontend.family.claim.family,
                "dtype": worker.dtype,
                "quantization": worker.quantization,
                "backend": worker.backend,
                "graphs": worker.graphs,
                "draft_sources": worker.draft_sources,
                "restarts": self._client.pool.restarts,
            }
        )

    def _card(self, name: str) -> Json:
        """OpenAI's fields, vLLM's and Anthropic's, since all three ask on this route."""
        context, adapter = self._frontend.worker_info.capacity.context, self._adapters.get(name)
        source = self._frontend.family.source
        base = source.checkpoint.name if source.adapter else self._names[0]
        parent = (adapter and adapter.base_model_name) or base
        family = self._frontend.family
        takes_images = family.claim.image_marker is not None and self._client.args.image_limit > 0
        kinds = {"text": True, "image": takes_images, "video": family.takes_videos}
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "mmcore",
            "root": adapter.path if adapter else source.name,
            "parent": parent if adapter or source.adapter else None,
            "max_model_len": context,
            "input_modalities": [kind for kind, is_taken in kinds.items() if is_taken],
            "type": "model",
            "display_name": name,
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._started)),
            "lifecycle": "active",
            "max_input_tokens": context,
            "max_tokens": context,
        }

    def _check_model(self, name: str | None) -> None:
        if name and name not in self._names and name not in self._adapters:
            others = ", or an adapter that /v1/models lists" if self._adapters else ""
            use = f"Use {self._names[0]!r}{others}."
            message = f"The model {name!r:.200} does not exist here. {use}"
            raise ApiError(404, message, "model_not_found", "model")


def build_app(
    client: EngineClient, args: ServerArgs, origins: Sequence[str], log: RequestLog | None = None
) -> ASGIApp:
    # FastAPI's documentation pages load their scripts from elsewhere.
    app = FastAPI(title="mmcore", version=__version__, docs_url=None, redoc_url=None)
    routes = Routes(client, args)
    posts: list[tuple[str, type[ModelBody], Any]] = [
        ("/v1/chat/completions", ChatBody, ChatGeneration),
        ("/v1/completions", CompletionBody, CompletionGeneration),
        ("/v1/responses", ResponsesBody, ResponsesReply),
        ("/v1/responses/input_tokens", ResponsesBody, count_input_tokens),
        ("/v1/messages", MessagesBody, MessagesReply),
        ("/v1/messages/count_tokens", CountTokensBody, count_tokens),
        ("/tokenize", TokenizeBody, routes.tokenize),
        ("/detokenize", DetokenizeBody, routes.detokenize),
    ]
    for path, shape, handle in posts:
        app.post(path, name=handle.__name__)(routes.endpoint(shape, handle))
    _describe_bodies(app, {path: shape for path, shape, _ in posts})
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    app.get("/health")(routes.health)
    app.get("/load")(routes.load)
    app.get("/metrics")(routes.metrics)
    app.get("/version")(routes.version)
    add_playground(app)
    add_checks(app, routes.endpoint)

    async def on_error(request: Request, error: Exception) -> Response:
        return error_response(error, request.scope["path"])

    for kind in (HTTPException, ApiError, Exception):
        app.add_exception_handler(kind, on_error)
    guarded = AuthMiddleware(app, args.api_key or ())
    served = RequestIdMiddleware(open_to(origins, guarded), routes.statistics.count_response, log)
    if prefix := read_root_path(args.root_path):
        app.servers = [{"url": prefix}]
        return RootPathMiddleware(served, prefix, app.routes)
    return served


def _describe_bodies(app: FastAPI, shapes: dict[str, type[ModelBody]]) -> None:
    """In the OpenAPI document, once it is asked for. The schemas would delay every start."""
    without_bodies = app.openapi

    def openapi() -> Json:
        document = without_bodies()  # which FastAPI keeps
        for path, shape in shapes.items():
            if "requestBody" not in (operation := document["paths"][path]["post"]):
                content = {"application/json": {"schema": _inlined(shape.model_json_schema())}}
                operation["requestBody"] = {"required": True, "content": content}
        return document

    app.openapi = openapi  # type: ignore[method-assign]  # as FastAPI's manual does


def _inlined(schema: Any, definitions: Json | None = None) -> Any:
    """A schema that needs no definitions beside it."""
    if isinstance(schema, list):
        return [_inlined(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    definitions = schema.get("$defs", definitions)
    if definitions and "$ref" in schema:
        return _inlined(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    return {key: _inlined(value, definitions) for key, value in schema.items() if key != "$defs"}
