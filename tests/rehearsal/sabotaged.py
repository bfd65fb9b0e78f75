"""Runs a scenario on an engine that has a fault of each kind, for on_stand_in.py."""

import sys
from pathlib import Path

import torch

from mmcore.layers import Decoder
from mmcore.worker.model_runner import ModelRunner
from rehearsal.scenarios import SCENARIOS
from rehearsal.traffic import Traffic, start

forward, launch = Decoder.forward, ModelRunner._launch


def forward_that_breaks_a_capture(*arguments):
    if torch.cuda.is_current_stream_capturing():
        torch.cuda.synchronize()
    return forward(*arguments)


def launch_that_waits_and_takes_memory(*arguments):
    torch.empty(6 << 30, dtype=torch.uint8, device="cuda")[0].item()
    return launch(*arguments)


if __name__ == "__main__":
    Decoder.forward = forward_that_breaks_a_capture
    llm = start(SCENARIOS[sys.argv[1]], Path(sys.argv[2]))
    ModelRunner._launch = launch_that_waits_and_takes_memory
    Traffic(llm, []).lone_chat()
