"""`--allowed-origins`: the web pages elsewhere that may call the server."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from mmcore.errors import StartupError

_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^/?#*@,\s]+")
_USUAL_PORTS = {"http": ":80", "https": ":443"}


def read_origins(given: Sequence[str]) -> list[str]:
    """Each value is an origin or, as vLLM takes them, a JSON list of origins."""
    origins: list[str] = []
    for value in given:
        try:
            origins += json.loads(value) if value.lstrip().startswith("[") else [value]
        except ValueError:
            raise StartupError(
                f"--allowed-origins {value} is not a JSON list. Put each origin in double quotes, "
                f"and the list in single ones."
            ) from None
    return [_as_browsers_write_it(str(origin)) for origin in origins]


def _as_browsers_write_it(given: str) -> str:
    origin = given.strip().lower().removesuffix("/")
    if not _ORIGIN.fullmatch(origin):
        raise StartupError(
            f"--allowed-origins has {given!r}, which no browser would send. Write an origin as "
            f"https://example.com or http://localhost:3000, or * for all."
        )
    return origin.removesuffix(_USUAL_PORTS.get(origin.partition(":")[0], ""))


def open_to(origins: Sequence[str], app: ASGIApp) -> ASGIApp:
    """Preflights are answered here, before any key is asked for: a browser sends none with them."""
    if not origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=["X-Request-Id", "Request-Id", "Retry-After"],
    )
