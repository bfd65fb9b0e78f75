"""A family's goldens with every step padded to a graph's size, on Triton's interpreter.

A replay runs the stage again, so this shows the kernels on a graph's inputs, and not the capture.
"""

import sys
from pathlib import Path
from types import SimpleNamespace

from mmcore import LLM
from mmcore.worker import capture
from mmcore_kernels.cuda.kernels import CudaKernels
from support.gpu_goldens import assert_answers, checkpoint_and_cases


def main(family, scratch):
    CudaKernels.can_capture = property(lambda self: True, lambda self, value: None)
    CudaKernels.capture = lambda self, run, rows: SimpleNamespace(replay=lambda rows: run())
    capture.mixed_sizes = lambda width, rows: [rows]
    folder, cases = checkpoint_and_cases(family, Path(scratch), few=True)
    settings = {"max_num_seqs": 2, "max_num_batched_tokens": 48, "speculative_config": "none"}
    llm = LLM(folder, device="cpu", dtype="float32", attention_backend="triton", **settings)

    assert llm._frontend.worker_info.graphs["mixed"] == "captured"
    answers = "output_token_ids", "output_logprobs"
    assert_answers(llm, [case | {name: case[name][:3] for name in answers} for case in cases])


if __name__ == "__main__":
    main(*sys.argv[1:])
