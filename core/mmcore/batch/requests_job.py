"""A batch in OpenAI's format. The server's own routes answer it, in this process."""

from __future__ import annotations

import asyncio
import json
import os
from collections.abc import AsyncGenerator, Iterator, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

import httpx

from mmcore.api.client import EngineClient
from mmcore.args import ServerArgs
from mmcore.batch.concurrency import SizeLimiter, Work, run_all
from mmcore.batch.job import ReportRow, check_engine
from mmcore.batch.tables import JsonLines, Row, Table
from mmcore.batch.text_files import open_text
from mmcore.batch.work_list import Entry, WorkList
from mmcore.compat.lora_modules import LoRAModule
from mmcore.errors import StartupError
from mmcore.log import logger
from mmcore.server.app import build_app

_OPEN_BYTES = 64 << 20  # of the requests that are under way
_SPARE_REQUESTS = 16  # beyond those that the engine runs, so that some are always prepared
_RETRY_SECONDS = 1.0
_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
_SHAPE = '{"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": {...}}'


@dataclass(frozen=True)
class _Line:
    number: int
    size: int
    id: str  # a hash of its content, so that resuming notices an edit
    request: dict[str, Any]
    problem: str | None

    @property
    def entry(self) -> Entry:
        return _entry(self.request.get("custom_id"), self.id)


class RequestsJob:
    unit = "request"
    table: Table = JsonLines()

    def __init__(self, path: Path, model: str, adapters: Sequence[LoRAModule] = ()) -> None:
        self._path, self._model = path, model
        self._names = [model, *(adapter.name for adapter in adapters)]
        self._model_is_named = False
        self.settings: dict[str, Any] = {"kind of input": "OpenAI requests"}
        if adapters:
            self.settings["list of adapters"] = {
                name: os.path.realpath(at) if os.path.exists(at) else at for name, at, _ in adapters
            }

    def list_entries(self, work_list: WorkList) -> None:
        usable, first_problem = 0, None
        for line in self._lines():
            if work_list.has_name(line.entry.name):
                raise StartupError(
                    f"Line {line.number} of {self._path} repeats the custom_id "
                    f"{line.request['custom_id']!r}. Give each request its own."
                )
            work_list.add(line.entry)
            first_problem = first_problem or line.problem
            if not line.problem:
                usable += 1
                self._model_is_named |= line.request["body"].get("model") in self._names
        if not usable:
            raise StartupError(f"{self._path} has no request. {first_problem or 'It is empty.'}")

    def mark_done(self, row: Row, work_list: WorkList) -> None:
        work_list.mark_done(_entry(row["custom_id"], row["id"]))

    async def run(self, client: EngineClient, work_list: WorkList, report: ReportRow) -> None:
        concurrency = len(client.pool.replicas) * client.frontend.worker_info.capacity.sequences
        args = ServerArgs(served_model_name=[self._model], api_key=())
        transport = httpx.ASGITransport(build_app(client, args, ()), raise_app_exceptions=False)
        open_bytes = SizeLimiter(_OPEN_BYTES, min_items=2)
        if not self._model_is_named:
            logger.info("%s answers every request, whichever model it names.", self._model)

        async def answer(http: httpx.AsyncClient, line: _Line) -> None:
            try:
                result = await self._send(http, line)
            finally:
                open_bytes.leave(line.id)
            check_engine(client)
            report({"id": line.id, "custom_id": line.request.get("custom_id"), **result}, 1)

        async def tasks(http: httpx.AsyncClient) -> AsyncGenerator[Work, None]:
            for line in self._lines():
                if not work_list.is_done(line.entry):
                    await open_bytes.enter(line.id, line.size)
                    yield answer(http, line)

        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
            await run_all(tasks(http), concurrency + _SPARE_REQUESTS)

    async def _send(self, http: httpx.AsyncClient, line: _Line) -> Row:
        if line.problem:
            return {"response": None, "error": {"code": "invalid_request", "message": line.problem}}
        ignored = ("stream", "stream_options", *(() if self._model_is_named else ["model"]))
        body = json.dumps({k: v for k, v in line.request["body"].items() if k not in ignored})
        while (reply := await http.post(line.request["url"], content=body)).status_code == 429:
            await asyncio.sleep(_RETRY_SECONDS)
        content, error = reply.json(), None
        if reply.is_error:
            fault = content["error"]
            error = {"code": fault.get("code") or fault["type"], "message": fault["message"]}
        response = {"status_code": reply.status_code, "request_id": reply.headers["x-request-id"]}
        return {"response": {**response, "body": content}, "error": error}

    def _lines(self) -> Iterator[_Line]:
        try:
            with open_text(self._path) as file:
                for number, text in enumerate(file, 1):
                    if text := text.strip().lstrip("\ufeff"):
                        yield _parse(number, text)
        except UnicodeError:
            raise StartupError(f"{self._path} is not UTF-8. Save it in that encoding.") from None


def _parse(number: int, text: str) -> _Line:
    try:
        request = json.loads(text)
        problem = _problem(request)
    except (ValueError, RecursionError) as error:
        request, problem = {}, f"is not valid JSON ({getattr(error, 'msg', error)})"
    if not isinstance(request, dict) or not isinstance(request.get("custom_id"), str | int):
        request, identity = {}, f"{number} {text}"
    else:
        identity = json.dumps(request)
    digest = sha256(identity.encode()).hexdigest()[:32]
    problem = problem and f"Line {number} {problem}. Write each request on one line, as {_SHAPE}."
    return _Line(number, len(text), f"batch_req_{digest}", request, problem)


def _problem(request: Any) -> str | None:
    if not isinstance(request, dict):
        return "is not a JSON object"
    if not isinstance(request.get("custom_id"), str | int):
        return "has no custom_id"
    if not isinstance(request.get("body"), dict):
        return "has no body"
    if request.get("url") not in _ROUTES or str(request.get("method", "POST")).upper() != "POST":
        return f"is not a POST to one of {', '.join(_ROUTES)}"
    return None


def _entry(custom_id: Any, line_id: str) -> Entry:
    name = line_id if custom_id is None else str(custom_id)
    return Entry(name.encode(errors="backslashreplace").decode(), line_id)
