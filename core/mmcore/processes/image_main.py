"""An image worker. It takes calls of LocalImageWork, and sends each one's result or error."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mmcore.child_process import connect_to_parent
from mmcore.errors import EngineError, InvalidRequest
from mmcore.family import Family
from mmcore.inputs.documents import Document, title
from mmcore.inputs.image_work import LocalImageWork
from mmcore.log import logger

_KEPT_DOCUMENTS = 16
_KEPT_BYTES = 64 << 20  # or the last document, if that is more


class _DocumentCache:
    """The last documents' bytes, so that they need not come again with every page."""

    def __init__(self) -> None:
        self._kept: dict[bytes, bytes] = {}

    def complete(self, document: Document) -> Document | None:
        data = self._kept.pop(document.digest, document.data)
        if not data:
            return None
        while self._kept and (
            len(self._kept) >= _KEPT_DOCUMENTS
            or len(data) + sum(map(len, self._kept.values())) > _KEPT_BYTES
        ):
            del self._kept[next(iter(self._kept))]
        self._kept[document.digest] = data
        return replace(document, data=data)


def _reply(
    work: LocalImageWork, documents: _DocumentCache, method: str, arguments: tuple[Any, ...]
) -> Any:
    """None asks for the call again, with the document's bytes."""
    source, *rest = arguments
    if isinstance(source, Document) and (source := documents.complete(source)) is None:
        return None
    try:
        return getattr(work, method)(source, *rest)
    except InvalidRequest as error:
        return error
    except Exception as error:
        logger.error("An image could not be prepared.", exc_info=error)
        why = f"{type(error).__name__}: {error}"
        return EngineError(f"{title(*arguments[:2])} could not be prepared: {why}")


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"  # the cores are the engine's
    channel, (args, source) = connect_to_parent()
    family = Family(args, source, quiet=True)
    family.tokenizer  # noqa: B018  # loaded now, not during the first request
    work, documents = LocalImageWork(args, family), _DocumentCache()
    channel.send("ready")
    while True:
        call = channel.receive()
        channel.send("ready" if call is None else _reply(work, documents, *call))
        del call


if __name__ == "__main__":
    with suppress(EOFError):
        main()
