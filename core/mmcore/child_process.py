"""A `python -m` child that cannot outlive its parent, and pickled messages to and from it."""

from __future__ import annotations

import ctypes
import os
import pickle
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from mmcore.log import logger, show_logs

_HEADER = struct.Struct("<Q")
_POLL_SECONDS = 0.1
_SET_PARENT_DEATH_SIGNAL = 1


class Channel:
    """Raises EOFError once the other end is gone, and TimeoutError after `timeout` of silence."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._sending = threading.Lock()
        weakref.finalize(self, connection.close).atexit = False

    def send(self, message: Any, timeout: float | None = None) -> None:
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        header = _HEADER.pack(len(body))
        with self._sending:
            for part in [header + body] if len(body) < 1 << 16 else [header, body]:
                self._transfer(memoryview(part), select.POLLOUT, timeout)

    def receive(self, timeout: float | None = None) -> Any:
        header = bytearray(_HEADER.size)
        self._transfer(memoryview(header), select.POLLIN, timeout)
        body = bytearray(_HEADER.unpack(header)[0])
        self._transfer(memoryview(body), select.POLLIN, timeout)
        return pickle.loads(body)

    def close(self) -> None:
        """Wakes any thread that is waiting on it. The socket goes with the last of them."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def is_closed(self) -> bool:
        poller = select.poll()
        poller.register(self._socket, getattr(select, "POLLRDHUP", select.POLLHUP))
        return bool(poller.poll(0))

    def _transfer(self, rest: memoryview, direction: int, timeout: float | None) -> None:
        while rest:
            try:
                if direction == select.POLLIN:
                    count = self._socket.recv_into(rest, 0, socket.MSG_DONTWAIT)
                else:
                    count = self._socket.send(rest, socket.MSG_DONTWAIT)
            except BlockingIOError:
                self._wait(direction, timeout)
                continue
            except OSError as error:
                raise EOFError from error
            if not count:
                raise EOFError
            rest = rest[count:]

    def _wait(self, direction: int, timeout: float | None) -> None:
        """Counts short waits, not the clock, so that a suspended machine times nothing out."""
        poller, waited = select.poll(), 0.0
        poller.register(self._socket, direction)
        while not poller.poll(None if timeout is None else _POLL_SECONDS * 1000):
            waited += _POLL_SECONDS
            if timeout is not None and waited >= timeout:
                raise TimeoutError


class Process:
    """Runs `module` with `connection` as its socket to the parent. It inherits `files` too."""

    def __init__(
        self,
        module: str,
        connection: socket.socket,
        files: Sequence[int] = (),
        environment: Mapping[str, str] | None = None,
    ) -> None:
        started: Future[subprocess.Popen[bytes]] = Future()
        # It imports from where its parent does: `-m` alone would put the working folder first.
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        imports = {"PYTHONPATH": path, "PYTHONSAFEPATH": "1"}

        def start_and_wait() -> None:
            # Linux ties a child's death signal to the thread that started it, so this one stays.
            try:
                process = subprocess.Popen(
                    [sys.executable, "-m", module, *map(str, [connection.fileno(), *files])],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[connection.fileno(), *files],
                    env={**os.environ, **imports, **(environment or {})},
                    start_new_session=True,  # Ctrl-C reaches the parent only
                )
            except OSError as error:
                started.set_exception(error)
            else:
                started.set_result(process)
                process.wait()

        with connection:
            threading.Thread(target=start_and_wait, name=f"mmcore-{module}", daemon=True).start()
            self._process = started.result()

    @property
    def alive(self) -> bool:
        return self._process.returncode is None

    def kill(self, grace: float = 0) -> int:
        """Returns its exit status. One that is already leaving gets `grace` seconds to do so."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(grace)
        self._process.kill()
        return self._process.wait()


def start_child(module: str) -> tuple[Process, Channel]:
    """Run `module` on this machine, and return the parent's end of its channel too."""
    ours, theirs = socket.socketpair()
    return Process(module, theirs), Channel(ours)


def describe_exit(status: int | None) -> str:
    """How a process ended, in words that follow its name, such as "exited with status 1"."""
    if status is None:
        return "was lost with its machine"
    if status == -signal.SIGKILL:
        return "was killed, as happens when the machine runs out of memory"
    return f"died of signal {-status}" if status < 0 else f"exited with status {status}"


def send_setup(channel: Channel, setup: Any, timeout: float | None = None) -> None:
    """Send what the child gets from `connect_to_parent`. A failure shows at the next receive."""
    try:
        channel.send((logger.getEffectiveLevel(), setup), timeout)
    except (EOFError, TimeoutError):
        channel.close()


def connect_to_parent() -> tuple[Channel, Any]:
    if sys.platform == "linux":  # this works even on a child that is stopped or stuck
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL))
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)
    channel = Channel(connection)
    log_level, setup = channel.receive()
    logger.setLevel(log_level)
    show_logs()
    return channel, setup
