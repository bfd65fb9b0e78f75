"""The step loop: plan, launch, commit. A step that raises costs only the request that caused it."""

from __future__ import annotations

from collections import deque

from mmcore.engine.request import Update
from mmcore.engine.scheduler import Scheduler
from mmcore.log import logger
from mmcore.worker.step import Runner, RunningStep, StepPlan


class EngineCore:
    """With `overlap`, each step is launched before the results of the one before are read."""

    def __init__(self, scheduler: Scheduler, runner: Runner, *, overlap: bool = False) -> None:
        self.scheduler = scheduler
        self._runner = runner
        self._overlap = overlap
        self._plans: deque[StepPlan] = deque()  # not committed yet
        self._launched: deque[RunningStep] = deque()
        self._suspects: list[list[int]] = []  # groups from a failed step, each to be run apart

    @property
    def busy(self) -> bool:
        return bool(len(self.scheduler) or self._plans)

    def step(self) -> list[Update]:
        group = self._suspects.pop() if self._suspects else None
        plan = self.scheduler.plan(group)
        try:
            if plan:
                self._plans.append(plan)
                self._launched.append(self._runner.launch(plan))
            left_in_flight = 1 if plan and self._overlap and group is None else 0
            if len(self._plans) <= left_in_flight:
                return []
            result = self._launched[0].result()
        except Exception as error:
            return self._isolate(self._roll_back(), group, error)
        except BaseException:  # such as Ctrl-C, after which the engine must still be usable
            self._roll_back()
            raise
        self._launched.popleft()
        return self.scheduler.commit(self._plans.popleft(), result)

    def _roll_back(self) -> list[int]:
        involved = self.scheduler.roll_back(self._plans)
        self._plans.clear()
        self._launched.clear()
        return involved

    def _isolate(
        self, involved: list[int], group: list[int] | None, error: Exception
    ) -> list[Update]:
        """Halve the step until the culprit has failed alone."""
        if group is None:
            logger.warning("A step failed (%r); retrying its requests apart.", error)
        else:  # others may share an image with the group, but they have their own turn
            involved = [request for request in involved if request in group]
        if involved and group is not None and len(group) == 1:
            logger.error("A request failed while running alone.", exc_info=error)
            why = f"The model failed on this request: {type(error).__name__}: {error}"
            return [self.scheduler.fail(group[0], why)]
        half = len(involved) // 2
        self._suspects += [part for part in (involved[half:], involved[:half]) if part]
        return []
