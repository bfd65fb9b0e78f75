"""Starts engines on the device, and checks their back end, their graphs and their answers."""

from __future__ import annotations

import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest
import torch

from gpu_check.rounding import Case, Rounding, assert_within
from mmcore import LLM, RequestOutput
from mmcore.step import Phase
from mmcore.testing import greedy, logprobs_of
from mmcore.worker import device as worker_device

DRY = os.environ.get("MMCORE_DRY_RUN") == "1"
DEVICE = torch.device("cpu") if DRY else torch.device("cuda", 0)
# From the card alone, so that no fault in choosing a back end can change what is expected.
TRITON = not DRY and torch.cuda.get_device_capability(DEVICE)[0] >= 8
HALF = "bfloat16" if DRY or TRITON else "float16"
DTYPES = [HALF, "float32"]
# Fewer places than requests, so that some start while others decode.
SETTINGS = {
    "device": DEVICE.type,
    "max_num_seqs": 2 if DRY else 6,
    "max_num_batched_tokens": 128 if DRY else 512,
    "kv_cache_memory_bytes": 128 << 20,
    "speculative_config": "none",
}
needs_gpu = pytest.mark.skipif(DRY, reason="needs a GPU")

_FLOAT32_TOLERANCE = 0.002  # as for the goldens on a CPU
_ALTERNATIVES = 20
_HARMLESS = "The context is cut"  # by the small cache in SETTINGS


@pytest.fixture(autouse=True)
def no_warnings(caplog: pytest.LogCaptureFixture) -> Iterator[None]:
    """The engine recovers from a failed step or capture, with only a warning to show for it."""
    caplog.set_level(logging.INFO, "mmcore")
    yield
    own = (record for record in caplog.get_records("call") if record.name == "mmcore")
    warnings = (one for one in own if one.levelno >= logging.WARNING)
    found = [caplog.handler.format(one) for one in warnings if not one.msg.startswith(_HARMLESS)]
    assert not found, found


class _Counted:
    def __init__(self, graph: Any, engine: Engine) -> None:
        self._graph, self._engine = graph, engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._graph, name)

    def replay(self, rows: int) -> torch.Tensor:
        self._engine.replays += 1
        return self._graph.replay(rows)


class Engine:
    """An `LLM` that counts, for each kind of step, how many there were and how many replayed."""

    def __init__(self, folder: str | Path, dtype: str = "float32", **settings: Any) -> None:
        self.replays, self.dtype = 0, dtype
        self.steps: Counter[str] = Counter()
        self.replayed: Counter[str] = Counter()
        select = worker_device.select_kernels
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(worker_device, "select_kernels", lambda *a: self._counting(select(*a)))
            self.llm = LLM(str(folder), dtype=dtype, **SETTINGS | settings)
        self.info, self.has_graphs = self.llm._frontend.worker_info, TRITON
        backend = "cuda" if TRITON else "torch"
        assert DRY or self.info.backend == backend, f"the back end is {self.info.backend}"
        assert self.info.dtype == dtype
        if core := getattr(self.llm.llm_engine._steps, "core", None):  # unless it has ranks
            self.scheduler, self.runner = core.scheduler, core._runner
            self.has_graphs = TRITON or self.kernels.can_capture
            self._count_steps()
        if self.has_graphs:
            assert self.info.graphs["decode"] == "captured"

    def _counting(self, kernels: Any) -> Any:
        capture, self.kernels = kernels.capture, kernels
        kernels.capture = lambda function, rows: _Counted(capture(function, rows), self)
        return kernels

    def _count_steps(self) -> None:
        launch, advance = self.runner.launch, self.runner.encoder.advance

        def counted_advance(*arguments: Any, **options: Any) -> Any:
            before = self.replays
            done = advance(*arguments, **options)
            self.replayed["encoder"] += self.replays - before
            self.replays = before
            return done

        def counted_launch(plan: Any) -> Any:
            before, phases = self.replays, {chunk.phase for chunk in plan.chunks}
            kind = "mixed" if len(phases) > 1 else "decode" if Phase.DECODE in phases else "other"
            step = launch(plan)
            self.steps[kind] += 1
            self.replayed[kind] += self.replays > before
            return step

        self.runner.launch, self.runner.encoder.advance = counted_launch, counted_advance

    def assert_graphs_were_used(self, *, encoder: bool = False, mixed: bool = True) -> None:
        assert self.steps["decode"] and self.steps["mixed"], self.steps
        if self.has_graphs:
            told = f"a step did not replay: {self.replayed} of {self.steps}; {self.info.graphs}"
            assert self.replayed["decode"] == self.steps["decode"], told
            # A CPU's recording does not take every family's prefill.
            assert DRY or not mixed or self.replayed["mixed"], told
            assert self.replayed["encoder"] or not encoder, told

    def check(
        self, cases: Sequence[Case], rounding: Rounding | None = None, times: int = 2
    ) -> None:
        """Asks for each case several `times`, to different lengths.

        So later requests join running ones, and find their images and prefixes in the caches.
        In 16 bits, `rounding` is the reference's.
        """
        asked = [*cases] * times
        lengths = [len(case["output_token_ids"]) for case in asked]
        lengths = [max(1, n - 2 * (index % 3)) for index, n in enumerate(lengths)]
        results = self.llm.chat(
            [case["messages"] for case in asked],
            [greedy(length, logprobs=_ALTERNATIVES) for length in lengths],
            use_tqdm=False,
            lora_request=[case.get("request") for case in asked],
        )
        assert [result.error for result in results] == [None] * len(asked)
        assert [len(result.outputs[0].token_ids) for result in results] == lengths
        if self.dtype == "float32":
            for case, result in zip(asked, results, strict=True):
                _assert_exact(case, result)
        else:
            assert rounding
            assert_within(rounding, asked, results)


def _assert_exact(case: Case, result: RequestOutput) -> None:
    [answer] = result.outputs
    own = slice(len(answer.token_ids))
    assert list(answer.token_ids) == case["output_token_ids"][own], case["name"]
    wanted = pytest.approx(case["output_logprobs"][own], abs=_FLOAT32_TOLERANCE)
    assert logprobs_of(answer) == wanted, case["name"]
