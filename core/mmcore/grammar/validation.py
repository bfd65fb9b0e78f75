"""Compiles each grammar once in another process, before an engine sees it.

A short grammar can take minutes or gigabytes to compile, and a long chain of rules overflows the
compiler's stack. A thread could be neither stopped nor survived.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from functools import lru_cache
from multiprocessing import Pipe

from mmcore.errors import EngineError
from mmcore.grammar.special import SpecialTokens

Verdict = tuple[str, str]  # the grammar as an engine takes it, and what is wrong with it

_REMEMBERED_GRAMMARS = 128
_PATIENCE_SECONDS = 30
_LIMIT_SIGNALS = (signal.SIGPROF, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT)
_TOO_COMPLEX = "it is too large or too deeply nested to compile quickly"


class _Child:
    def __init__(self, vocabulary_size: int, special: SpecialTokens) -> None:
        self._line, theirs = Pipe()
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "mmcore.grammar.validation_main", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": path, "PYTHONSAFEPATH": "1"},
                start_new_session=True,
            )
        threading.Thread(target=self._process.wait, daemon=True).start()
        self._line.send((vocabulary_size, special.names, special.eos))

    @property
    def alive(self) -> bool:
        return self._process.returncode is None

    def ask(self, parts: str) -> Verdict | None:
        """None if it has gone for a reason that is not the grammar's."""
        try:
            self._line.send(parts)
            if self._line.poll(_PATIENCE_SECONDS):
                verdict: Verdict = self._line.recv()
                return verdict
        except (EOFError, OSError):
            pass
        self._process.kill()
        return ("", _TOO_COMPLEX) if -self._process.wait() in _LIMIT_SIGNALS else None


@dataclass
class _Case:
    lock: threading.Lock = field(default_factory=threading.Lock)
    verdict: Verdict | None = None


class GrammarValidator:
    """May be used from any thread."""

    def __init__(self, vocabulary_size: int, special: SpecialTokens) -> None:
        self._size, self._special = vocabulary_size, special
        self._case = lru_cache(_REMEMBERED_GRAMMARS)(lambda _: _Case())
        self._places = threading.Semaphore(max(2, min(8, (os.cpu_count() or 1) // 4)))
        self._idle: list[_Child] = []

    def verdict(self, parts: str) -> Verdict:
        case = self._case(parts)
        with case.lock:  # a burst of one grammar is tried once
            if not case.verdict:
                with self._places:
                    case.verdict = self._try(parts)
            return case.verdict

    def _try(self, parts: str) -> Verdict:
        while True:
            try:
                child, fresh = self._idle.pop(), False
            except IndexError:
                child, fresh = _Child(self._size, self._special), True
            if verdict := child.ask(parts):
                self._idle += [child] if child.alive else []
                return verdict
            if fresh:
                raise EngineError("The grammar compiler did not answer. See the log, and retry.")
