"""Starts the engine, then serves it over HTTP."""

from __future__ import annotations

import gc
import socket
from collections.abc import Sequence

import uvicorn

from mmcore.api.client import EngineClient
from mmcore.args import EngineArgs
from mmcore.errors import StartupError
from mmcore.log import logger
from mmcore.server.app import build_app


def serve(args: EngineArgs, host: str, port: int, names: Sequence[str]) -> None:
    with _bind(host, port) as listener:  # first, so that a taken port is reported at once
        client = EngineClient(args)
        try:
            config = uvicorn.Config(build_app(client, names), log_level="warning", lifespan="off")
            config.load()
            gc.freeze()
            listener.listen(config.backlog)
            address = f"[{host}]" if ":" in host else host
            logger.info("Serving %s at http://%s:%d", names[0], address, listener.getsockname()[1])
            uvicorn.Server(config).run([listener])
        finally:
            client.shutdown()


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
