"""Starts a server for a benchmark, pauses it between its turns, and watches its memory."""

from __future__ import annotations

import ctypes
import os
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from glob import glob

import httpx
import psutil

_LAUNCH_SECONDS = 900


class Server:
    """`target` is a shell command with {port} and perhaps {model}, or a running server's URL."""

    def __init__(self, name: str, target: str, model: str) -> None:
        self.name, self.model = name, model
        self.launch_seconds: float | None = None
        self.peak_bytes = 0
        self._target = target
        self._process: subprocess.Popen[bytes] | None = None
        self.url = target.rstrip("/").removesuffix("/v1")

    def start(self, *, watch_memory: bool = True) -> None:
        """Returns once the server has answered a question, with the server paused."""
        if self._target.startswith(("http://", "https://")):
            return
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        command = self._target.replace("{port}", str(port)).replace("{model}", self.model)
        began = time.perf_counter()
        with tempfile.TemporaryFile() as log:
            self._process = subprocess.Popen(
                command, shell=True, stdout=log, stderr=log, start_new_session=True
            )
            if watch_memory:
                threading.Thread(target=self._watch_memory, daemon=True).start()
            while not self._answers():
                if (
                    self._process.poll() is not None
                    or time.perf_counter() > began + _LAUNCH_SECONDS
                ):
                    log.seek(0)
                    tail = log.read()[-2000:].decode(errors="replace")
                    raise RuntimeError(f"{self.name} did not start. Its log ends:\n{tail}")
                time.sleep(0.1)
        self.launch_seconds = time.perf_counter() - began
        self._signal(signal.SIGSTOP)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Idle servers may spin, so only the one whose turn it is runs at all."""
        self._signal(signal.SIGCONT)
        time.sleep(0.5)
        try:
            yield
        finally:
            time.sleep(0.5)  # lets it finish dropping a cancelled stream
            self._signal(signal.SIGSTOP)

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

    def stop(self) -> None:
        self._signal(signal.SIGKILL)
        if self._process:
            self._process.wait()

    def _answers(self) -> bool:
        question = [{"role": "user", "content": "Hello"}]
        body = {"model": self.model, "messages": question, "max_tokens": 1}
        try:
            socket.create_connection(("127.0.0.1", httpx.URL(self.url).port)).close()
            url = f"{self.url}/v1/chat/completions"
            return httpx.post(url, json=body, timeout=_LAUNCH_SECONDS, trust_env=False).is_success
        except (OSError, httpx.TransportError):
            return False

    def _tree(self) -> list[psutil.Process]:
        if self._process is None or self._process.poll() is not None:
            return []
        with suppress(psutil.Error):
            root = psutil.Process(self._process.pid)
            return [root, *root.children(recursive=True)]
        return []

    def _signal(self, number: int) -> None:
        for process in self._tree():
            with suppress(ProcessLookupError):
                os.kill(process.pid, number)

    def _watch_memory(self) -> None:
        while tree := self._tree():
            with suppress(psutil.Error):
                held = sum(p.memory_info().rss for p in tree) + memfd_bytes(tree)
                self.peak_bytes = max(self.peak_bytes, held)
            time.sleep(1)


def memfd_bytes(processes: list[psutil.Process]) -> int:
    """Shared memory that is held by a descriptor is in no process's resident set."""
    sizes = {}
    for link in (link for p in processes for link in glob(f"/proc/{p.pid}/fd/*")):
        with suppress(OSError):
            if os.readlink(link).startswith("/memfd:"):
                status = os.stat(link)
                sizes[status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())
