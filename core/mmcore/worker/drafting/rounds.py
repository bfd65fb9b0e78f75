"""A round is a decode step with drafts: they are made, run beside their chunks, and checked."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from torch import Tensor

from mmcore.speculative_config import Speculation
from mmcore.step import Chunk, StepPlan
from mmcore.worker.collectives import RankGroup
from mmcore.worker.drafting.chain import Chain
from mmcore.worker.drafting.drafter import Drafter
from mmcore.worker.drafting.earnings import Costs
from mmcore.worker.drafting.proposer import Prices, Proposer
from mmcore.worker.launched import LaunchedStep
from mmcore.worker.run_stage import RunStage
from mmcore.worker.sampler import TokenSampler
from mmcore.worker.step_sampling import sample_and_accept
from mmcore.worker.transfers import read

# About how many rows take as long to multiply as the weights take to read.
_FREE_ROWS_ON_CPU, _FREE_ROWS_ON_GPU = 20, 128
_MOST_REQUESTS = 32  # beyond that, looking for drafts takes the host longer than they could save
_USUAL_PAUSE = 0.15  # of a GPU between steps that do not overlap, until it has been measured

Drafts = list[list[int]]  # for each of a plan's chunks


class Rounds:
    """With `repeats_rows`, a rejection makes the next step run the accepted tokens again.

    Drafts do not take a step beyond `rows_like_one`, where the kernels round in another way.
    """

    def __init__(
        self,
        speculation: Speculation,
        proposer: Proposer,
        drafter: Drafter | None,
        check: RunStage,
        sampler: TokenSampler,
        group: RankGroup | None,
        *,
        asynchronous: bool,
        repeats_rows: bool,
        rows_like_one: int | None,
    ) -> None:
        self._proposer, self._drafter, self._check = proposer, drafter, check
        self._sampler, self._group = sampler, group
        self._asynchronous, self._repeats_rows = asynchronous, repeats_rows
        self._rows_like_one, self._adaptive = rows_like_one or 0, speculation.adaptive
        usual = _MOST_REQUESTS if speculation.adaptive else check.most_rows
        self._most_requests = speculation.most_requests or usual
        self._costs: dict[int, Costs] = {}
        self._pause, self._last_round = _USUAL_PAUSE, 0.0

    def run(
        self, step: LaunchedStep, plain: Callable[[], None], must_hurry: Callable[[], bool]
    ) -> None:
        """`plain` runs the step if all its chunks stay one token long."""
        plan, began = step.plan, time.perf_counter()
        chunks, costs = plan.chunks, self._costs_for(len(plan.chunks))
        leads = not (self._group and self._group.rank)
        looks = leads and len(chunks) <= self._most_requests
        looks &= bool(plan.draft_rows or self._asynchronous)
        chains = self._proposer.start(chunks) if looks else []
        step.wants_drafts = self._wants_drafts(plan, chains, began)
        drafts: Drafts = [[] for _ in chunks]
        if plan.draft_rows:
            if self._drafter:
                self._drafter.begin()
            drafts = self._lead(plan, chains, must_hurry) if leads else self._follow(chunks)
        extended = [*map(Chunk.with_drafts, chunks, drafts)]
        rows, checked = sum(len(chunk.token_ids) for chunk in extended), time.perf_counter()
        if rows > len(chunks):
            tokens = sample_and_accept(step, self._sampler, self._check(extended), drafts)
        else:
            plain()
            if self._asynchronous and not plan.draft_rows:  # its results are still to come
                costs.note_untimed_step()
                return
            sampled = read(step.tokens) if step.tokens is not None else []
            tokens = [[sampled[step.rows[c.run_id]]] if c.sampling else [] for c in chunks]
        self._last_round = ended = time.perf_counter()
        costs.note_step(rows, ended - checked)
        own_share = costs.length(len(chunks)) / costs.length(rows)
        step.draft_seconds = ended - began - (ended - checked) * own_share
        if plan.draft_rows and chains:
            by_run = {chunk.run_id: own for chunk, own in zip(chunks, tokens, strict=True)}
            for chain in chains:
                chain.score(by_run[chain.chunk.run_id], self._proposer.chances)
            costs.note_round(len(chunks), sum(map(len, tokens)), rows, checked - began)

    def _wants_drafts(self, plan: StepPlan, chains: Sequence[Chain], now: float) -> bool:
        """In the next step."""
        costs = self._costs_for(len(plan.chunks))
        if len(plan.chunks) > self._most_requests or (self._adaptive and costs.rests):
            return False
        if not self._asynchronous:
            return True
        # A step with room for drafts cannot overlap, so it must pay for the pause.
        if self._last_round and costs.step_seconds:
            pause = min((now - self._last_round) / costs.step_seconds, 2 * self._pause)
            self._pause += (pause - self._pause) / 16
        self._last_round = 0.0
        return self._proposer.expected_profit(chains, self._prices(plan)) > self._pause

    def _lead(self, plan: StepPlan, chains: list[Chain], must_hurry: Callable[[], bool]) -> Drafts:
        own_rows = sum(len(chunk.token_ids) for chunk in plan.chunks)
        rows = min(plan.draft_rows, self._check.most_rows - own_rows)
        if len(plan.chunks) <= self._rows_like_one:
            rows = min(rows, self._rows_like_one - own_rows)
        if chains:
            prices, costs = self._prices(plan), self._costs_for(len(plan.chunks))
            run = self._run_drafter
            self._proposer.extend(chains, max(0, rows), prices, costs, run, must_hurry)
        by_run = {chain.chunk.run_id: chain.drafts for chain in chains}
        drafts = [by_run.get(chunk.run_id, []) for chunk in plan.chunks]
        if self._group:
            self._group.broadcast_object((None, drafts))
        return drafts

    def _run_drafter(self, chains: Sequence[Chain]) -> Tensor:
        assert self._drafter
        drafts = [chain.drafts for chain in chains]
        if self._group:
            self._group.broadcast_object(([chain.chunk.run_id for chain in chains], drafts))
        return self._drafter.logits([chain.chunk for chain in chains], drafts)

    def _follow(self, chunks: Sequence[Chunk]) -> Drafts:
        """Rank 0 names the chunks of each draft step, and none when it has the final drafts."""
        assert self._group
        by_run = {chunk.run_id: chunk for chunk in chunks}
        while True:
            message: tuple[list[int] | None, Drafts] = self._group.broadcast_object()
            run_ids, drafts = message
            if run_ids is None:
                return drafts
            assert self._drafter
            self._drafter.logits([by_run[run_id] for run_id in run_ids], drafts)

    def _prices(self, plan: StepPlan) -> Prices:
        costs = self._costs_for(len(plan.chunks))
        row = costs.row * (2 if self._repeats_rows else 1)
        return Prices(costs.token_worth(len(plan.chunks)), row, costs.draft_step)

    def _costs_for(self, requests: int) -> Costs:
        if (size := (requests - 1).bit_length()) not in self._costs:
            free_rows = _FREE_ROWS_ON_GPU if self._asynchronous else _FREE_ROWS_ON_CPU
            self._costs[size] = Costs(2**size // 2 + 1, free_rows)
        return self._costs[size]
