"""An image worker. It acknowledges each call of LocalImageWork, then sends its result or error."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mmcore.child_process import connect_to_parent
from mmcore.errors import EngineError, InvalidRequest
from mmcore.family import Family
from mmcore.inputs.image_work import LocalImageWork
from mmcore.log import logger
from mmcore.processes.image_workers import ImageCall, subject_of
from mmcore.shared_memory import share


def _reply(work: LocalImageWork, files: dict[bytes, bytes], call: ImageCall) -> Any:
    """`files` has the bytes of earlier calls, by digest. The frontend says which to keep."""
    file = replace(call.file, data=files.setdefault(call.file.digest, call.file.data))
    for digest in call.forget:
        del files[digest]
    subject = subject_of(call.method, file, call.arguments)
    try:
        result = getattr(work, call.method)(file, *call.arguments)
        if call.share_pixels:
            shared = zip(result, share([piece.pixels for piece in result]), strict=True)
            return [replace(piece, pixels=pixels) for piece, pixels in shared]
        return result
    except InvalidRequest as error:
        error.code = error.code or (
            "invalid_video" if subject.startswith("Video") else "invalid_image"
        )
        return error
    except Exception as error:
        logger.error("An image could not be prepared.", exc_info=error)
        why = f"{type(error).__name__}: {error}"
        return EngineError(f"{subject} could not be prepared: {why}")


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"  # the cores are the engine's
    channel, (args, source) = connect_to_parent()
    family = Family(args, source, quiet=True)
    family.tokenizer  # noqa: B018  # loaded now, not during the first request
    work = LocalImageWork(args, family)
    files: dict[bytes, bytes] = {}
    channel.send("ready")
    while True:
        call = channel.receive()
        channel.send("received")
        channel.send(_reply(work, files, call))
        del call


if __name__ == "__main__":
    with suppress(EOFError):
        main()
