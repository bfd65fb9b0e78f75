"""The engine process: `python -m mmcore.api.engine_main FD`.

It receives its arguments, answers with a WorkerInfo or a StartupError, then takes lists of requests
to add and of ids to drop, and sends lists of updates.
"""

from __future__ import annotations

import gc
import os
import socket
import sys
import threading
from queue import SimpleQueue
from typing import NoReturn

from mmcore.api.assembly import start_core
from mmcore.api.channel import Channel
from mmcore.engine.core import EngineCore
from mmcore.engine.request import Request
from mmcore.errors import StartupError
from mmcore.family import Family
from mmcore.log import logger, show_logs

Inbox = SimpleQueue[list[Request | int]]


def _listen(channel: Channel, inbox: Inbox) -> NoReturn:
    try:
        while True:
            inbox.put(channel.receive())
    except EOFError:
        os._exit(0)  # the front is gone, however it ended


def _serve(core: EngineCore, channel: Channel, inbox: Inbox) -> NoReturn:
    while True:
        while not core.busy or not inbox.empty():
            for command in inbox.get():
                if isinstance(command, Request):
                    core.scheduler.add(command)
                else:
                    core.scheduler.remove(command)
        if updates := core.step():
            channel.send(updates)


def main() -> None:
    channel, inbox = Channel(socket.socket(fileno=int(sys.argv[1]))), Inbox()
    args, source, log_level = channel.receive()
    threading.Thread(target=_listen, args=(channel, inbox), daemon=True).start()
    logger.setLevel(log_level)
    show_logs()
    try:
        core, worker = start_core(args, Family(args, source, quiet=True))
    except StartupError as error:
        channel.send(error)
        return
    gc.freeze()  # so that collections during serving do not walk torch's objects
    channel.send(worker)
    _serve(core, channel, inbox)


if __name__ == "__main__":
    try:
        main()
    except EOFError:
        os._exit(0)
