"""How a check ends, and which part of the plugin is to blame."""

from __future__ import annotations

import re
import textwrap
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import mmcore
import mmcore_kernels
from mmcore.errors import InvalidRequest

CHECKS = (
    "claim",
    "rows",
    "profile",
    "cut",
    "encoder",
    "merge",
    "alone",
    "batched",
    "chunked",
    "cached",
    "graphs",
    "drafted",
    "weights",
    "reference",
    "sharded",
)
MODEL = "mmcore_build_model"
ENCODER, DECODER = f"{MODEL} (its encoder)", f"{MODEL} (its decoder)"
IMAGE_TOKENS = f"{MODEL} (how its decoder attends to image tokens)"
TOKENIZING = "mmcore_load_tokenizer or the chat template"
REFERENCE = "the reference"  # in place of a hook, while no code of the plugin runs

_NOT_THE_PLUGIN = tuple(
    str(Path(package.__file__ or "").parent) for package in (mmcore, mmcore_kernels)
)
_LIBRARIES = re.compile(r"[/\\](torch|numpy|PIL|pluggy|contextlib\.py|functools\.py)($|[/\\])")


@dataclass(frozen=True)
class CheckResult:
    check: str
    status: Literal["passed", "failed", "skipped"]
    text: str

    def __str__(self) -> str:
        status = "FAILED" if self.status == "failed" else self.status
        head = f"{status:<8}{self.check:<11}"
        return head + textwrap.indent(self.text, " " * len(head)).lstrip()


@dataclass(frozen=True)
class Attempt:
    """What is being run, in case it never returns."""

    hook: str
    case: str
    timeouts: int | None = 1  # multiples of --step-timeout; None for a download


class Skipped(Exception):
    """Its message says why the check does not apply."""


class CannotRun(Skipped):
    def __init__(self, what: str, case: str) -> None:
        super().__init__(
            f"the reference cannot run, which says nothing about the plugin. On {case}: "
            f"{' '.join(what.split())}"
        )
        self.what = what


class Failure(Exception):
    def __init__(self, hook: str, what: str, case: str) -> None:
        super().__init__(f"{hook}: {what}\nSmallest input: {case}")
        self.hook, self.what, self.case = hook, what, case

    @classmethod
    def from_error(cls, error: BaseException, hook: str, case: str) -> Failure:
        """Blames `hook`, unless the error or its traceback names another."""
        while error.__cause__ and str(error.__cause__) in str(error):
            error = error.__cause__  # the core only reworded it
        frames = traceback.extract_tb(error.__traceback__)
        named = [frame.name for frame in frames if frame.name.startswith("mmcore_")]
        named += re.findall(r"plugin's (mmcore_\w+)", str(error))
        if any(frame.filename.endswith("worker/encoder.py") for frame in frames):
            named.append(ENCODER)
        own = [
            f" (at {frame.filename}:{frame.lineno})"
            for frame in frames
            if not (frame.filename.startswith(_NOT_THE_PLUGIN) or _LIBRARIES.search(frame.filename))
        ]
        what = f"{type(error).__name__}: {error}{own[-1] if own else ''}"
        return cls(named[0] if named else hook, what, case)


class HookTracker:
    """Reports each attempt before it runs, and turns whatever it raises into a `Failure`."""

    def __init__(self, report: Callable[[Attempt], None]) -> None:
        self._report = report

    @contextmanager
    def __call__(
        self, hook: str, case: str, timeouts: int | None = 1, *, may_refuse: bool = False
    ) -> Iterator[None]:
        self._report(Attempt(hook, case, timeouts))
        try:
            yield
        except (Failure, Skipped):
            raise
        except (Exception, SystemExit) as error:
            if may_refuse and isinstance(error, InvalidRequest):
                raise
            raise Failure.from_error(error, hook, case) from error


def failure_of(attempt: Callable[[], object]) -> Failure | None:
    try:
        attempt()
    except Failure as failure:
        return failure.with_traceback(None)
    except InvalidRequest:  # a plugin may refuse any image
        pass
    return None
