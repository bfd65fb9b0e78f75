"""A `python -m` child that cannot outlive its parent, and pickled messages to and from it."""

from __future__ import annotations

import copyreg
import ctypes
import errno
import io
import os
import pickle
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import wraps
from types import SimpleNamespace
from typing import Any, ParamSpec, TypeVar

from mmcore.backoff import Backoff
from mmcore.errors import EngineError
from mmcore.log import logger, show_logs
from mmcore.shared_memory import SharedBuffer

P = ParamSpec("P")
T = TypeVar("T")

_HEADER = struct.Struct("<QQ")  # the pickle's size, and how many shared buffers follow it
_SIZE = struct.Struct("<Q")
_DESCRIPTOR = struct.Struct("i")
_AS_DESCRIPTOR, _AS_BYTES = b"d", b"b"
_LEAST_POLLS = 20  # in a timeout
_LONGEST_POLL_SECONDS = 1.0
_SET_PARENT_DEATH_SIGNAL = 1
_START_SECONDS = 60
_RETRY_SECONDS = 30  # for which a request waits while no child can be started
_OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# A kill may come from an operator, or from another program's memory. It is a request's doing only
# if it comes this often in a row while the child works on that request alone.
KILLS_TO_BLAME = 3


class ChildUnavailable(Exception):
    """No child could take the work, which is not to blame. The cause may pass."""


class OutOfDescriptors(OSError):
    """A message was lost, since this process could open no more files. The channel still works."""


class Channel:
    """Raises EOFError once the other end is gone, and TimeoutError after `timeout` of silence.

    A SharedBuffer in a message travels as its descriptor on a Unix socket, and else as its bytes.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._sending = threading.Lock()
        weakref.finalize(self, connection.close).atexit = False

    def send(self, message: Any, timeout: float | None = None) -> None:
        body, buffers = _pickled(message)
        size = sum(map(len, body))
        parts = [memoryview(_HEADER.pack(size, len(buffers))), *body]
        with self._sending:
            for part in [memoryview(b"".join(parts))] if size < 1 << 16 else parts:
                self._write(part, timeout)
            for buffer in buffers:
                self._send_buffer(buffer, timeout)

    def receive(self, timeout: float | None = None) -> Any:
        size, count = _HEADER.unpack(self._read(_HEADER.size, timeout))
        body = self._read(size, timeout)
        if not count:
            return pickle.loads(body)
        buffers = [self._receive_buffer(timeout) for _ in range(count)]
        if None in buffers:
            raise OutOfDescriptors(errno.EMFILE, os.strerror(errno.EMFILE))
        return _Unpickler(body, buffers).load()

    def close(self) -> None:
        """Wakes any thread that is waiting on it. The socket goes with the last of them."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def is_closed(self) -> bool:
        poller = select.poll()
        poller.register(self._socket, getattr(select, "POLLRDHUP", select.POLLHUP))
        return bool(poller.poll(0))

    def _send_buffer(self, buffer: SharedBuffer, timeout: float | None) -> None:
        self._write(_SIZE.pack(buffer.size), timeout)
        if buffer.descriptor is not None and self._socket.family == socket.AF_UNIX:
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, _DESCRIPTOR.pack(buffer.descriptor))]
            with suppress(EOFError):  # the system also limits the descriptors that are in flight
                self._call(self._socket.sendmsg, select.POLLOUT, timeout, [_AS_DESCRIPTOR], rights)
                return
        self._write(_AS_BYTES, timeout)
        self._write(buffer.read(0, buffer.size), timeout)

    def _receive_buffer(self, timeout: float | None) -> SharedBuffer | None:
        """None if the system dropped its descriptor."""
        [size] = _SIZE.unpack(self._read(_SIZE.size, timeout))
        room = socket.CMSG_LEN(_DESCRIPTOR.size)
        kind, rights, _, _ = self._call(self._socket.recvmsg, select.POLLIN, timeout, 1, room)
        if not kind:
            raise EOFError
        if kind == _AS_BYTES:
            return SharedBuffer(self._read(size, timeout), size)
        if not (rights and rights[0][2]):
            return None
        [descriptor] = _DESCRIPTOR.unpack(rights[0][2])
        os.set_inheritable(descriptor, False)
        return SharedBuffer.adopt(descriptor, size)

    def _write(self, data: bytes | bytearray | memoryview, timeout: float | None) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._call(self._socket.send, select.POLLOUT, timeout, rest) :]

    def _read(self, size: int, timeout: float | None) -> bytearray:
        rest = memoryview(data := bytearray(size))
        while rest:
            if not (count := self._call(self._socket.recv_into, select.POLLIN, timeout, rest, 0)):
                raise EOFError
            rest = rest[count:]
        return data

    def _call(
        self, method: Callable[..., T], direction: int, timeout: float | None, *arguments: Any
    ) -> T:
        """Call a method of the socket, once it can go on without blocking."""
        while True:
            try:
                return method(*arguments, socket.MSG_DONTWAIT)
            except BlockingIOError:
                pass
            except OSError as error:
                raise EOFError from error
            self._wait(direction, timeout)

    def _wait(self, direction: int, timeout: float | None) -> None:
        """Counts short waits, not the clock, so that a suspended machine times nothing out."""
        poller, waited = select.poll(), 0.0
        poller.register(self._socket, direction)
        if timeout is None:
            poller.poll()
            return
        seconds = min(timeout / _LEAST_POLLS, _LONGEST_POLL_SECONDS)
        while not poller.poll(seconds * 1000):
            if (waited := waited + seconds) >= timeout:
                raise TimeoutError


def _pickled(message: Any) -> tuple[list[memoryview], list[SharedBuffer]]:
    """The message with numbers in place of its shared buffers, and those buffers.

    It comes in parts, since copying a large file into one would hold every other thread up.
    """
    body: list[memoryview] = []
    buffers: list[SharedBuffer] = []

    def set_aside(buffer: SharedBuffer) -> tuple[Any, ...]:
        buffers.append(buffer)
        return SharedBuffer, (len(buffers) - 1,)

    file = SimpleNamespace(write=lambda part: body.append(pickle.PickleBuffer(part).raw()))
    pickler = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = {**copyreg.dispatch_table, SharedBuffer: set_aside}
    pickler.dump(message)
    return body, buffers


class _Unpickler(pickle.Unpickler):
    """Puts shared buffers back in place of their numbers."""

    def __init__(self, body: bytearray, buffers: Sequence[SharedBuffer | None]) -> None:
        super().__init__(io.BytesIO(body))
        self._buffers = buffers

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._buffers.__getitem__ if found is SharedBuffer else found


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
            except BaseException as error:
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

    @property
    def suspended(self) -> bool:
        """Whether a signal such as SIGSTOP has stopped it."""
        with suppress(AttributeError, ChildProcessError):  # macOS may lack the call
            flags = os.WSTOPPED | os.WNOHANG | os.WNOWAIT
            return os.waitid(os.P_PID, self._process.pid, flags) is not None
        return False

    def kill(self, grace: float = 0) -> int:
        """Returns its exit status. One that is already leaving gets `grace` seconds to do so."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(grace)
        self._process.kill()
        return self._process.wait()


def start_child(module: str, send_buffer_bytes: int = 0) -> tuple[Process, Channel]:
    """Run `module` on this machine, and return the parent's end of its channel too."""
    try:
        ours, theirs = socket.socketpair()
        channel = Channel(ours)
        if send_buffer_bytes:
            ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, send_buffer_bytes)
        return Process(module, theirs), channel
    except Exception as error:
        raise ChildUnavailable(f"could not be started: {error!r}") from None


def wait_until_ready(process: Process, channel: Channel) -> None:
    """Take a child's first message, which it sends before it is given any work."""
    try:
        channel.receive(_START_SECONDS)
    except EOFError:
        raise ChildUnavailable(f"{describe_exit(process.kill(grace=1))} as it started") from None
    except TimeoutError:
        process.kill()
        raise ChildUnavailable(f"did not start within {_START_SECONDS} s") from None


def retry_while_unavailable(child: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Repeat a call that raises ChildUnavailable, with back-off, and then raise EngineError."""

    def decorate(call: Callable[P, T]) -> Callable[P, T]:
        @wraps(call)
        def retrying(*arguments: P.args, **keywords: P.kwargs) -> T:
            backoff = Backoff(_RETRY_SECONDS, failures=2)
            while True:
                try:
                    return call(*arguments, **keywords)
                except ChildUnavailable as error:
                    why, pause = f"{child} {error}.", backoff.fail()
                if backoff.exhausted:
                    raise EngineError(f"{why} Retry later; the log may have more on the cause.")
                if not pause:
                    logger.warning("%s Trying again.", why)
                time.sleep(pause)

        return retrying

    return decorate


def ended_from_outside(status: int | None) -> bool:
    """Whether it was killed, or lost with its machine, rather than crashed or left."""
    return status is None or -status in _OUTSIDE_SIGNALS


def describe_exit(status: int | None) -> str:
    """How a process ended, in words that follow its name, such as "exited with status 1"."""
    if status is None:
        return "was lost with its machine"
    if status == -signal.SIGKILL:
        return "was killed, as happens when the machine runs out of memory"
    return f"died of signal {-status}" if status < 0 else f"exited with status {status}"


def send_setup(channel: Channel, setup: Any) -> None:
    """Send what the child gets from `connect_to_parent`. A failure shows at the next receive."""
    try:
        channel.send((logger.getEffectiveLevel(), setup), _START_SECONDS)
    except (EOFError, TimeoutError):
        channel.close()


def connect_to_parent() -> tuple[Channel, Any]:
    channel = channel_to_parent()
    return channel, receive_setup(channel)


def channel_to_parent() -> Channel:
    """Call it in the main thread."""
    if sys.platform == "linux":  # this works even on a child that is stopped or stuck
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL))
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)
    return Channel(connection)


def receive_setup(channel: Channel) -> Any:
    log_level, setup = channel.receive()
    logger.setLevel(log_level)
    show_logs()
    return setup
