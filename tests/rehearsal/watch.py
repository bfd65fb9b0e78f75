"""Watches the engine in each of a scenario's processes, and logs what it sees as lines of JSON."""

import json
import logging
import os
import time
import traceback
from typing import Any

from rehearsal.counts import Counts, noting_waits, take_violations
from rehearsal.replacements import after_import

LOG_VARIABLE = "REHEARSAL_LOG"
_READING_ON_THE_HOST = {
    ("adapters.py", "hold"),
    ("fallback.py", "_plan"),
    ("fallback_recurrent.py", "delta_rule"),
}


def log(event: str, **facts: object) -> None:
    with open(os.environ[LOG_VARIABLE], "a") as file:
        file.write(json.dumps({"event": event, **facts}) + "\n")


def fault(text: str) -> None:
    log("fault", text=text)


def kind_of(plan: Any) -> str:
    phases = {chunk.phase.value for chunk in plan.chunks}
    if plan.job and not plan.job_waits:
        return "with encoder"
    if phases != {"decode"}:
        return "mixed" if "decode" in phases else "prefill"
    if plan.draft_rows:
        return "with drafts"
    return "with grammar" if _is_constrained(plan) else "decode"


def _is_constrained(plan: Any) -> bool:
    from mmcore.grammar.constraint import constraint_of

    return any(chunk.sampling and constraint_of(chunk.sampling.params) for chunk in plan.chunks)


def _may_wait(plan: Any, what: str, stack: traceback.StackSummary) -> bool:
    """The waits that docs/gpu-rehearsal.md lists."""
    files = {os.path.basename(frame.filename) for frame in stack}
    calls = {(os.path.basename(frame.filename), frame.name) for frame in stack}
    if what == "cudaFree":
        return False
    if calls & _READING_ON_THE_HOST:
        return True
    if any(frame.filename.endswith("mmcore_transformers/encoder.py") for frame in stack):
        return True
    if plan.draft_rows and "rounds.py" in files:
        return True
    # The step's own event is recorded last, so this one is an earlier step's.
    return what == "cudaEventSynchronize" and "in_flight.py" in files and _is_constrained(plan)


def _place(stack: traceback.StackSummary) -> str:
    ours = [frame for frame in stack if "site-packages" not in frame.filename]
    return " < ".join(f"{os.path.basename(f.filename)}:{f.lineno}" for f in ours[:-4:-1])


class WatchedRunner:
    def __init__(self, runner: Any, memory: Any) -> None:
        self._launch, self._memory = runner.launch, memory
        self.last_plan: Any = None
        self.own_seconds = 0.0  # that the last launch's checks took
        runner.launch = self.launch

    def launch(self, plan: Any) -> Any:
        self.last_plan = plan
        try:
            with noting_waits() as waits:
                return self._launch(plan)
        except Exception:
            fault(f"A step raised:\n{traceback.format_exc()}")
            raise
        finally:
            began = time.thread_time()
            for what, stack in waits:
                if not _may_wait(plan, what, stack):
                    fault(f"A launch waits for the device at {_place(stack)}")
            _report_violations()
            if self._memory.update():
                log("memory", peak=self._memory.peak, spare=self._memory.spare)
            self.own_seconds = time.thread_time() - began


def _report_violations() -> None:
    for violation in take_violations():
        fault(f"A rule of CUDA is broken: {violation}")


_watched: list[WatchedRunner] = []


def _watch_start_up(startup: Any) -> None:
    start, plan_memory, profiles = startup.start_worker, startup.plan_memory, []

    def noting_profile(args: Any, profile: Any, *rest: Any, **keywords: Any) -> Any:
        profiles.append(profile)
        return plan_memory(args, profile, *rest, **keywords)

    def start_and_watch(args: Any, *rest: Any, **keywords: Any) -> Any:
        from rehearsal.memory import MemoryUse  # imports torch

        try:
            worker = start(args, *rest, **keywords)
        finally:
            _report_violations()
        info = worker.info
        log(
            "started",
            backend=info.backend,
            stages=info.graphs,
            attention=getattr(worker.runner._kernels, "attention_paths", {}),
            drafts=info.draft_sources,
            graphs=Counts.now().graphs,
            context=info.capacity.context,
        )
        piece_bytes = info.capacity.piece_rows * profiles[-1].row_bytes
        memory = MemoryUse(args.gpu_memory_utilization, piece_bytes, worker.runner.encoder)
        _watched.append(WatchedRunner(worker.runner, memory))
        return worker

    startup.start_worker, startup.plan_memory = start_and_watch, noting_profile


def _watch_steps(core: Any) -> None:
    step = core.EngineCore.step

    def step_and_log(self: Any) -> Any:
        runner = _watched[-1]
        runner.last_plan, before, began = None, Counts.now(), time.thread_time()
        outputs = step(self)
        seconds, used = time.thread_time() - began - runner.own_seconds, Counts.now() - before
        if plan := runner.last_plan:
            log(
                "step",
                kind=kind_of(plan),
                seconds=seconds,
                launches=used.launches,
                **used._asdict(),
            )
        return outputs

    core.EngineCore.step = step_and_log


def _watch_warnings() -> None:
    """The engine recovers from most faults, and only a warning shows that there was one."""
    make_record = logging.getLogRecordFactory()

    def make_and_log(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        record = make_record(*arguments, **keywords)
        if record.levelno >= logging.WARNING and record.name.startswith("mmcore"):
            log("warning", text=record.getMessage())
        return record

    logging.setLogRecordFactory(make_and_log)


def install() -> None:
    after_import("mmcore.worker.startup")(_watch_start_up)
    after_import("mmcore.engine.core")(_watch_steps)
    _watch_warnings()
