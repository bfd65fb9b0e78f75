"""Starts a server for a benchmark, pauses it between its turns, and watches its memory."""

from __future__ import annotations

import ctypes
import os
import re
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from glob import glob
from pathlib import Path
from typing import IO

import httpx
import psutil

_LAUNCH_SECONDS = 900


class Server:
    """`target` is a shell command with {port} and perhaps {model}, or a running server's URL."""

    def __init__(self, name: str, target: str, model: str) -> None:
        self.name, self.model = name, model
        self.launch_seconds: float | None = None
        self.peak_bytes = 0
        self.is_external = target.startswith(("http://", "https://"))
        self.url = target.rstrip("/").removesuffix("/v1")
        self._target = target
        self._process: subprocess.Popen[bytes] | None = None
        self._members: set[psutil.Process] = set()
        self._awake = threading.Event()
        self._log: IO[bytes] | None = None
        # Made once, because making a client takes more processor time than a request.
        self._http = httpx.Client(headers={"Connection": "close"}, trust_env=False)

    def start(self, *, watch_memory: bool = True) -> None:
        """Returns once the server has answered a question, with the server paused."""
        if self.is_external:
            return
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        command = self._target.replace("{port}", str(port)).replace("{model}", self.model)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        began = time.perf_counter()
        self._process = process = subprocess.Popen(
            command, shell=True, stdout=self._log, stderr=self._log, start_new_session=True
        )
        self._awake.set()
        if watch_memory:
            threading.Thread(target=self._watch_memory, args=[process], daemon=True).start()
        while not self.answers(_LAUNCH_SECONDS):
            if process.poll() is not None or time.perf_counter() > began + _LAUNCH_SECONDS:
                raise RuntimeError(f"{self.name} did not start. Its log ends:\n{self.log_tail()}")
            time.sleep(0.03)
        self.launch_seconds = time.perf_counter() - began
        self._pause()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Idle servers may spin, so only the one whose turn it is runs at all."""
        self._signal(signal.SIGCONT)
        self._awake.set()
        self.settle()  # its timers all fall due at once
        try:
            yield
        finally:
            self.settle()  # lets it finish dropping a cancelled stream
            self._pause()

    def settle(self, at_most_seconds: float = 2) -> None:
        """Waits until the server uses next to no processor time."""
        tree, deadline = self._tree(), time.perf_counter() + at_most_seconds
        used = _cpu_seconds(tree)
        while time.perf_counter() < deadline:
            time.sleep(0.15)
            before, used = used, _cpu_seconds(tree)
            if used - before < 0.025:
                return

    def log_tail(self) -> str:
        if self._log is None:
            return ""
        size = os.fstat(self._log.fileno()).st_size
        return os.pread(self._log.fileno(), 2000, max(size - 2000, 0)).decode(errors="replace")

    def frontend_seconds(self) -> float:
        """Processor time of the process that listens: all its threads, but not its children."""
        port = httpx.URL(self.url).port
        frontend = next(
            process
            for process in self._tree()
            if any(c.status == "LISTEN" and c.laddr.port == port for c in process.net_connections())
        )
        clock = ctypes.c_int()  # psutil's times move in steps of 10 ms
        if error := ctypes.CDLL(None).clock_getcpuclockid(frontend.pid, ctypes.byref(clock)):
            raise OSError(error, os.strerror(error))
        return time.clock_gettime(clock.value)

    def high_water_bytes(self) -> int:
        """The sum of each process's own peak, so it misses none, however brief."""
        return sum(high_water_bytes(process.pid) for process in self._tree())

    def stop(self) -> None:
        self._signal(signal.SIGKILL)
        if self._process and self._log:
            self._process.wait()
            self._log.close()
        self._process = self._log = None
        self._members = set()
        self._awake.set()  # so that the watcher ends

    def answers(self, timeout: float) -> bool:
        question = [{"role": "user", "content": "Hello"}]
        body = {"model": self.model, "messages": question, "max_tokens": 1}
        try:
            if not self.is_external:  # far cheaper than a request that fails
                socket.create_connection(("127.0.0.1", httpx.URL(self.url).port)).close()
            url = f"{self.url}/v1/chat/completions"
            return self._http.post(url, json=body, timeout=timeout).is_success
        except (OSError, httpx.TransportError):
            return False

    def _tree(self) -> list[psutil.Process]:
        """Members are remembered, so that those of a server that crashed can still be killed."""
        if (process := self._process) and process.poll() is None:
            with suppress(psutil.Error):
                root = psutil.Process(process.pid)
                self._members = {*self._members, root, *root.children(recursive=True)}
        return sorted((p for p in self._members if p.is_running()), key=lambda p: p.pid)

    def _pause(self) -> None:
        self._awake.clear()
        self._signal(signal.SIGSTOP)

    def _signal(self, number: int) -> None:
        for process in self._tree():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def _watch_memory(self, process: subprocess.Popen[bytes]) -> None:
        """Sleeps while the server is paused, so that it takes no time from another's turn."""
        while self._awake.wait() and self._process is process:
            with suppress(psutil.Error):
                tree = self._tree()
                held = sum(p.memory_info().rss for p in tree) + memfd_bytes(tree)
                self.peak_bytes = max(self.peak_bytes, held)
            time.sleep(1)


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    seconds = 0.0
    for process in processes:
        with suppress(psutil.Error):
            seconds += sum(process.cpu_times()[:2])
    return seconds


def high_water_bytes(pid: int) -> int:
    """Not from getrusage, whose peak a child inherits."""
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def memfd_bytes(processes: list[psutil.Process]) -> int:
    """Shared memory that is held by a descriptor is in no process's resident set."""
    sizes = {}
    for link in (link for p in processes for link in glob(f"/proc/{p.pid}/fd/*")):
        with suppress(OSError):
            if os.readlink(link).startswith("/memfd:"):
                status = os.stat(link)
                sizes[status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())
