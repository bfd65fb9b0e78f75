"""What a plugin's tests may use: the conformance kit, and helpers for tests of their own.

Importing it does not import torch.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from mmcore.args import EngineArgs
from mmcore.testing.bound_plugin import BoundPlugin
from mmcore.testing.goldens import check_golden, read_golden
from mmcore.testing.requests import greedy, logprobs_of, message, random_image, random_video
from mmcore.testing.supervisor import run_checks
from mmcore.testing.torch_models import randomise, transformers_answer
from mmcore.testing.transformers_reference import TransformersReference

__all__ = [
    "BoundPlugin",
    "TransformersReference",
    "check_golden",
    "check_plugin",
    "greedy",
    "logprobs_of",
    "message",
    "random_image",
    "random_video",
    "randomise",
    "read_golden",
    "transformers_answer",
]


def check_plugin(
    model: str | os.PathLike[str], *, checks: Sequence[str] | None = None, **settings: Any
) -> dict[str, str]:
    """Run `mmcore plugin check`, and raise AssertionError if any check fails.

    `checks` names the ones to run, and `settings` are the fields of `EngineArgs`. Returns "passed"
    or "skipped" for each check.
    """
    __tracebackhide__ = True
    verdicts = []
    for verdict in run_checks(EngineArgs(model=os.fspath(model), **settings), checks):
        print(verdict, flush=True)
        verdicts.append(verdict)
    if failed := [str(verdict) for verdict in verdicts if verdict.status == "failed"]:
        raise AssertionError("\n".join([f"The plugin for {model} breaks the contract:", *failed]))
    return {verdict.check: verdict.status for verdict in verdicts}
