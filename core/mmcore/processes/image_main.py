"""An image worker. It takes calls of LocalImageWork, and sends each one's result or error."""

from __future__ import annotations

import os
from contextlib import suppress

from mmcore.errors import EngineError, InvalidRequest
from mmcore.family import Family
from mmcore.inputs.image_work import LocalImageWork
from mmcore.log import logger
from mmcore.processes.child import join_parent


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"  # the cores are the engine's
    channel, (args, source) = join_parent()
    family = Family(args, source, quiet=True)
    family.tokenizer  # noqa: B018  # loaded now, not during the first request
    work = LocalImageWork(args, family)
    channel.send("ready")
    while True:
        if (call := channel.receive()) is None:
            channel.send("ready")
            continue
        method, arguments = call
        try:
            channel.send(getattr(work, method)(*arguments))
        except InvalidRequest as error:
            channel.send(error)
        except Exception as error:
            logger.error("An image could not be prepared.", exc_info=error)
            why = f"Image {arguments[1]} could not be prepared: {type(error).__name__}: {error}"
            channel.send(EngineError(why))
        del call, arguments


if __name__ == "__main__":
    with suppress(EOFError):
        main()
