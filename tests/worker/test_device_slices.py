"""Pacing on a GPU, against a device whose events arrive two steps late."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from mmcore.step import Chunk, EncoderJob, Phase, Piece, StepPlan
from mmcore.worker.device_slices import DeviceSlices
from mmcore.worker.encoder import LocalEncoderRunner
from mmcore.worker.launched import LaunchedStep

STAGES = 200


class Gpu:
    """A step takes `decode` seconds, or `token` for each of its tokens if that is more."""

    def __init__(self, monkeypatch, decode=0.01, token=4e-5, stage=0.004):
        self.decode, self.token, self.stage = decode, token, stage
        self.now, self.steps, self.budget = 0.0, 0, 8192
        monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: self._event())
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
        self.encoder = LocalEncoderRunner(self._encode, torch.device("meta"), lambda: None)
        self.slices = DeviceSlices(torch.device("cuda"), self.encoder.usage)

    def _event(self):
        def elapsed_time(later):
            assert event.query() and later.query()
            return 1000 * (later.time - event.time)

        event = SimpleNamespace(elapsed_time=elapsed_time)
        event.record = lambda stream: vars(event).update(time=self.now, step=self.steps)
        event.query = lambda: event.step <= self.steps - 2
        return event

    def _encode(self, pieces):
        for _ in range(STAGES):
            self.now += self.stage
            yield
        return [torch.zeros(1, 1)]

    def step(self, prefill=0, job=None, paced=True):
        """Returns its seconds."""
        prefill, began = min(prefill, self.budget), self.now
        chunks = [Chunk(0, Phase.DECODE, 9, [1], ()), Chunk(1, Phase.PREFILL, 0, [1] * prefill, ())]
        plan = StepPlan(chunks[: 1 + bool(prefill)], job, paced=paced)
        step = LaunchedStep(plan, 0)
        self.slices.begin(plan)
        self.now += max(self.decode, self.token * prefill)
        _, give_way = self.slices.after_decoder(step)
        self.done = self.encoder.advance(job, float("inf"), give_way)
        self.slices.after_encoder()
        self.steps, self.budget = self.steps + 1, step.tokens_per_slice
        return self.now - began


@pytest.mark.parametrize(
    ("decode", "token", "seconds"), [(0.003, 8e-6, 0.05), (0.01, 4e-5, 0.05), (0.06, 4e-4, 0.24)]
)
def test_a_long_prefill_comes_to_fill_a_slice_on_any_card(monkeypatch, decode, token, seconds):
    gpu = Gpu(monkeypatch, decode, token)
    for _ in range(30):
        gpu.step()

    steps = [gpu.step(prefill=9999) for _ in range(20)]

    assert max(steps) <= 1.01 * seconds and steps[-1] == pytest.approx(seconds, rel=0.01)


def test_short_prompts_do_not_lower_the_figure_and_a_slow_step_does(monkeypatch):
    gpu = Gpu(monkeypatch)
    for prefill in [9999] * 9 + [5] * 9:
        gpu.step(prefill)
    assert gpu.budget == pytest.approx(1250, abs=1)

    gpu.token *= 2  # as far into a long prompt
    for _ in range(4):
        gpu.step(prefill=9999)
    assert gpu.budget == pytest.approx(625, abs=1)


@pytest.mark.parametrize(
    ("prefill", "paced", "longest"), [(0, 1, 0.06), (999, 1, 0.065), (0, 0, 0.81)]
)
def test_the_encoder_gives_way_by_the_devices_time(monkeypatch, prefill, paced, longest):
    gpu = Gpu(monkeypatch)
    job = EncoderJob(0, [Piece(b"", np.zeros(1), cost=16384, rows=1)])

    steps = [gpu.step(prefill, job, paced)]
    while not gpu.done:
        steps.append(gpu.step(prefill, job, paced))
    gpu.step(), gpu.step()

    assert max(steps) == pytest.approx(longest, abs=gpu.stage)
    assert gpu.encoder.seconds == pytest.approx(STAGES * gpu.stage)
