"""Runs a step: plan, launch, commit. One that raises costs only the request that caused it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from mmcore.engine.request import EngineOutput, Request
from mmcore.engine.scheduler import Scheduler
from mmcore.errors import EngineError
from mmcore.log import logger
from mmcore.step import Interrupted, NotFiniteError, Runner, RunningStep, StepPlan


class EngineCore:
    """With `overlap`, each step is launched before the results of the one before are read.

    A step with drafts overlaps no other, since where the next one starts depends on its result.
    """

    def __init__(self, scheduler: Scheduler, runner: Runner, *, overlap: bool = False) -> None:
        self.scheduler = scheduler
        # Told who is in each step, and whether that is one suspect alone, in case it never returns.
        self.before_launch: Callable[[list[int], bool], None] | None = None
        self._runner = runner
        self._overlap = overlap
        self._plans: deque[StepPlan] = deque()  # not committed yet
        self._launched: deque[RunningStep] = deque()
        self._suspects: list[list[int]] = []  # subsets of a failed step, each to be run apart
        self._isolated: dict[int, int] = {}  # tokens that each request has yet to produce alone

    @property
    def busy(self) -> bool:
        return self.scheduler.has_work or bool(self._plans)

    def add(self, request: Request) -> None:
        self.scheduler.add(request)
        if request.isolated_tokens:
            self._roll_back()  # or it could be blamed for a step or a job that is under way
            self._isolated[request.id] = request.isolated_tokens

    def step(self) -> list[EngineOutput]:
        subset = self._next_subset()
        drains = self._plans and subset is None and self.scheduler.would_draft
        plan = None if drains else self.scheduler.plan(subset, drafts=not self._plans)
        if subset and not plan:
            self._isolated.pop(subset[0], None)
        try:
            if plan:
                self._launch(plan, subset)
            overlaps = plan and self._overlap and subset is None and not plan.draft_rows
            if len(self._plans) <= (1 if overlaps else 0):
                return []
            result = self._launched[0].result()
        except Interrupted:
            self._roll_back(interrupted=True)
            return []
        except EngineError:  # the device is lost, and no request is to blame
            self._roll_back()
            raise
        except (Exception, SystemExit) as error:
            return self._recover(subset, error)
        except BaseException:  # such as Ctrl-C, after which the engine must still be usable
            self._roll_back()
            raise
        self._launched.popleft()
        outputs = self.scheduler.commit(self._plans.popleft(), result)
        if outputs and subset and subset[0] in self._isolated:
            self._isolated[subset[0]] -= len(outputs[0].token_ids)
        return outputs

    def _next_subset(self) -> list[int] | None:
        """The suspects that the next step is confined to; None lets every request run."""
        if self._suspects:
            return self._suspects.pop()
        for request_id, tokens in list(self._isolated.items()):
            if tokens > 0 and request_id in self.scheduler:
                return [request_id]
            del self._isolated[request_id]
        return None

    def _launch(self, plan: StepPlan, subset: list[int] | None) -> None:
        self._plans.append(plan)
        if self.before_launch:
            self.before_launch(self._involved(subset), subset is not None and len(subset) == 1)
        self._launched.append(self._runner.launch(plan))

    def _involved(self, subset: list[int] | None) -> list[int]:
        """Others may share an image with a subset, but they have their own turn."""
        return [r for r in self.scheduler.involved_in(self._plans) if subset is None or r in subset]

    def _roll_back(self, *, interrupted: bool = False) -> None:
        self.scheduler.roll_back(self._plans, interrupted=interrupted)
        self._plans.clear()
        self._launched.clear()

    def _recover(self, subset: list[int] | None, error: BaseException) -> list[EngineOutput]:
        """Shrink the step if memory ran out. Otherwise halve it until the culprit fails alone."""
        involved = self._involved(subset)
        failed = self._plans[0 if len(self._launched) == len(self._plans) else -1]
        self._roll_back()
        if isinstance(error, MemoryError) and self.scheduler.step_budget.shrink_below(failed):
            logger.warning("A step ran out of memory; retrying with a smaller one.")
            self._suspects += [subset] if subset else []
            return []
        if involved and subset is not None and len(subset) == 1:
            logger.error("A request failed while running alone.", exc_info=error)
            self.scheduler.step_budget.reset()  # it was the request, not a lack of memory
            cause = (
                error if isinstance(error, NotFiniteError) else f"{type(error).__name__}: {error}"
            )
            return [self.scheduler.fail(subset[0], cause)]
        if subset is None:
            logger.warning("A step failed (%r); retrying its requests apart.", error)
        half = len(involved) // 2
        self._suspects += [part for part in (involved[half:], involved[:half]) if part]
        return []
