"""Starts the engine, then serves it over HTTP."""

from __future__ import annotations

import gc
import math
import signal
import socket
import sys
from functools import partial
from importlib import import_module

import uvicorn

from mmcore.api.client import EngineClient
from mmcore.args import EngineArgs, ServerArgs
from mmcore.errors import StartupError
from mmcore.inputs import heap
from mmcore.log import logger, show_logs
from mmcore.machine import allow_open_files
from mmcore.processes.importing import permanent_imports
from mmcore.server.origins import read_origins
from mmcore.server.request_log import RequestLog, logs_requests
from mmcore.server.root_path import read_root_path
from mmcore.server.send_deadline import DeadlineProtocol
from mmcore.server.tls import tls_context

_KEEP_ALIVE_SECONDS = 75  # longer than clients keep idle connections, so they close first
# A request takes the interpreter lock dozens of times, and a busy thread keeps it this long.
_SWITCH_SECONDS = 0.0005
_OPEN_FILES = 1 << 16  # the usual limit of 1,024 is below the length of the queue


class _Server(uvicorn.Server):
    """Stops serving once its engines have been given up."""

    def __init__(self, config: uvicorn.Config, client: EngineClient) -> None:
        super().__init__(config)
        self._client = client

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or bool(self._client.failure)


def serve(engine: EngineArgs, args: ServerArgs) -> None:
    show_logs()
    origins = read_origins(args.allowed_origins or ())
    prefix, tls = read_root_path(args.root_path), tls_context(args)
    log = RequestLog(args.disable_access_log_for_endpoints) if logs_requests(engine) else None
    heap.use_one_arena()
    # uvicorn takes SIGTERM over while it serves, drains, and then raises it again.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with _bind(args.host, args.port) as listener:  # first, so that a taken port is reported at once
        client = EngineClient(engine, args.max_queue_length + 1, meanwhile=_import_app)
        try:
            from mmcore.server.app import build_app

            config = uvicorn.Config(
                build_app(client, args, origins, log),
                http=partial(DeadlineProtocol, seconds=args.send_timeout),  # type: ignore[arg-type]
                log_level="warning",
                lifespan="off",
                ws="none",
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=math.ceil(args.drain_timeout),
            )
            config.load()
            config.ssl = tls
            allow_open_files(_OPEN_FILES)
            gc.freeze()
            sys.setswitchinterval(_SWITCH_SECONDS)
            listener.listen(config.backlog)
            host = f"[{args.host}]" if ":" in args.host else args.host
            url = f"{'https' if tls else 'http'}://{host}:{listener.getsockname()[1]}{prefix}"
            logger.info("Serving %s at %s", engine.model, url)
            _Server(config, client).run([listener])
            if client.failure:  # the status tells a supervisor to restart it
                raise StartupError(client.failure)
        finally:
            client.shutdown()


def _import_app() -> None:
    """FastAPI takes a third of a second, for which the engine should not wait to hear its model."""
    with permanent_imports():
        import_module("mmcore.server.app")


def _bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise StartupError(
            f"Cannot listen on {host} port {port}: {error}. Choose another --host or --port."
        ) from None
    return listener
