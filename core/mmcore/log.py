"""The `mmcore` logger."""

from __future__ import annotations

import logging
import os
from contextvars import ContextVar

logger = logging.getLogger("mmcore")
# The id of the HTTP request that is being worked on, if any.
current_request: ContextVar[str] = ContextVar("current_request", default="")


def _name_the_request(record: logging.LogRecord) -> bool:
    if request := current_request.get():
        record.msg, record.args = f"[{request}] {record.getMessage()}", ()
    return True


logger.addFilter(_name_the_request)


def show_logs() -> None:
    """Log to standard error, unless the program has set up logging itself."""
    if logger.level == logging.NOTSET:
        logger.setLevel(os.environ.get("MMCORE_LOG_LEVEL", "INFO").upper())
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s %(message)s", "%H:%M:%S"))
        handler.addFilter(lambda _: not logging.root.handlers)  # set up later: do not log twice
        logger.addHandler(handler)
