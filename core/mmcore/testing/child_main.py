"""The process in which the checks, and so the plugin, run."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Iterator

import torch

from mmcore.child_process import connect_to_parent
from mmcore.errors import StartupError
from mmcore.log import logger
from mmcore.testing import counts, drafts, graphs, invariance, purity, reference, weights
from mmcore.testing.harness import Harness
from mmcore.testing.verdicts import MODEL, CheckResult, Failure, HookTracker, Skipped

# Each returns what it has shown, or raises Failure or Skipped.
_CHECKS: dict[str, Callable[[Harness], str]] = {
    "claim": Harness.describe,
    "rows": counts.rows,
    "profile": counts.profile,
    "cut": purity.cut,
    "encoder": purity.encoder,
    "merge": purity.merge,
    "alone": invariance.alone,
    "batched": invariance.batched,
    "chunked": invariance.chunked,
    "cached": invariance.cached,
    "graphs": graphs.graphs,
    "drafted": drafts.drafted,
    "weights": weights.weights,
    "reference": reference.reference,
    "sharded": invariance.sharded,
}


def verdicts(harness: Harness, names: Iterable[str]) -> Iterator[CheckResult]:
    first_to_fail: dict[str, str] = {}
    for name in names:
        try:
            with torch.inference_mode(), harness.track(MODEL, f"the {name} check"):
                verdict = CheckResult(name, "passed", _CHECKS[name](harness))
        except Skipped as why:
            verdict = CheckResult(name, "skipped", str(why))
        except Failure as failure:
            first = first_to_fail.setdefault(str(failure), name)
            verdict = CheckResult(name, "failed", str(failure))
            if first != name:
                verdict = CheckResult(name, "skipped", f"it needs what failed under {first}")
        yield verdict


def main() -> None:
    channel, (args, names) = connect_to_parent()
    if "MMCORE_LOG_LEVEL" not in os.environ:  # the verdicts say what the log would
        logger.setLevel(logging.CRITICAL)
    try:
        harness = Harness(args, HookTracker(channel.send))
    except StartupError as error:  # there is no such checkpoint, which is no plugin's fault
        return channel.send(error)
    for verdict in verdicts(harness, names):
        channel.send(verdict)
    return None


if __name__ == "__main__":
    main()
