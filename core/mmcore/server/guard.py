"""What a request passes before it is parsed: the API key, and limits on size and load."""

from __future__ import annotations

import asyncio
import base64
import secrets
from collections.abc import Sequence
from contextlib import suppress

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from mmcore.args import ServerArgs
from mmcore.errors import InvalidRequest
from mmcore.inputs import heap
from mmcore.inputs.budget import Budget, Reservations
from mmcore.server.page import PAGE_PATHS
from mmcore.server.transport import ApiError, error_response, is_anthropic

_BODY_SILENCE_SECONDS = 60
_LEAST_BODY_BUDGET = 1 << 30
_LARGE_BODY = 1 << 17
_TRIM_SECONDS = 1.0
_LONGEST_STOP_STRING = 4096


class AuthMiddleware:
    """Checks the key, and gives each request reservations that are closed however it ends."""

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app, self._keys = app, [key.encode(errors="surrogateescape") for key in keys]
        self._trim_is_due = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._keys and scope["path"] != "/health" and not self._has_key(scope):
            return await _challenge(scope)(scope, receive, send)
        reservations = scope.setdefault("state", {})["reservations"] = Reservations()
        try:
            return await self._app(scope, receive, send)
        finally:
            reservations.close()
            if scope["state"].get("large") and not self._trim_is_due:
                # Not at once: in a run of large requests, each would fault the same pages in again.
                self._trim_is_due = True
                asyncio.get_running_loop().call_later(_TRIM_SECONDS, self._trim_heap)

    def _trim_heap(self) -> None:
        self._trim_is_due = False
        asyncio.get_running_loop().run_in_executor(None, heap.trim)

    def _has_key(self, scope: Scope) -> bool:
        offered = _offered_keys(scope)
        return any(secrets.compare_digest(given, key) for given in offered for key in self._keys)


def _is_page(scope: Scope) -> bool:
    """A browser cannot send a Bearer header when it opens a page, but can ask for a password."""
    return scope["method"] in ("GET", "HEAD") and scope["path"] in PAGE_PATHS


def _offered_keys(scope: Scope) -> list[bytes]:
    headers = dict(scope["headers"])
    offered = [headers.get(b"x-api-key", b"").strip()]
    scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"bearer":
        offered.append(given.strip())
    elif scheme.lower() == b"basic" and _is_page(scope):
        with suppress(ValueError):
            offered.append(base64.b64decode(given).partition(b":")[2])
    return offered


def _challenge(scope: Scope) -> Response:
    scheme, how = "Bearer", "Send it as 'Authorization: Bearer KEY'."
    if _is_page(scope):
        scheme = 'Basic realm="mmcore", charset="UTF-8"'
        how = "Give it as the password, with any user name."
    elif is_anthropic(scope["path"]):
        how = "Send it as 'x-api-key: KEY'."
    error = ApiError(401, f"This server needs an API key. {how}", "invalid_api_key")
    response = error_response(error, scope["path"])
    response.headers["WWW-Authenticate"] = scheme
    return response


class Limits:
    def __init__(self, args: ServerArgs) -> None:
        self._args = args
        self.queue = Budget(args.max_queue_length, places=True)
        self._bodies = Budget(max(_LEAST_BODY_BUDGET, 2 * args.max_body_bytes))

    async def read_body(self, request: Request, reservations: Reservations) -> list[bytes]:
        """In the parts that it came in, since joining a large one would hold the event loop."""
        self._check_size(int(request.headers.get("content-length", 0)))
        parts, size, stream = [], 0, request.stream()
        try:
            while part := await asyncio.wait_for(anext(stream, b""), _BODY_SILENCE_SECONDS):
                self._check_size(size := size + len(part))
                reservations.reserve_or_refuse(
                    self._bodies, len(part), "Too many large requests are open."
                )
                parts.append(part)
        except asyncio.TimeoutError:
            message = f"The body stopped arriving for {_BODY_SILENCE_SECONDS} s."
            raise ApiError(408, message, "request_timeout") from None
        finally:
            request.state.large = size > _LARGE_BODY
        return parts

    def join_queue(self, reservations: Reservations, prompts: int = 1) -> None:
        why = f"The queue is full, with {self.queue.used} prompts under way."
        reservations.reserve_or_refuse(self.queue, prompts, why)

    def check_request(self, prompts: int, n: int, stops: Sequence[str]) -> None:
        args = self._args
        if n > args.max_n:
            raise InvalidRequest(f"n may be at most {args.max_n}; see --max-n.", "n")
        if prompts > 1 and prompts * n > args.max_queue_length:
            raise InvalidRequest(
                f"prompt has {prompts} prompts of {n} choices each, more than the queue's "
                f"{args.max_queue_length} places. Split the request, or raise --max-queue-length.",
                "prompt",
            )
        if len(stops) > args.max_stop_strings or any(len(s) > _LONGEST_STOP_STRING for s in stops):
            raise InvalidRequest(
                f"stop may have at most {args.max_stop_strings} strings (see --max-stop-strings) "
                f"of at most {_LONGEST_STOP_STRING} characters.",
                "stop",
            )

    def _check_size(self, size: int) -> None:
        if size > self._args.max_body_bytes:
            message = (
                f"The body is larger than {self._args.max_body_bytes:,} bytes. Send fewer or "
                f"smaller images or videos, or restart with a larger --max-body-bytes."
            )
            raise ApiError(413, message, "request_too_large")
