"""The process in which the checks, and so the plugin, run."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Iterator

import torch

from mmcore.errors import StartupError
from mmcore.log import logger
from mmcore.processes.child import join_parent
from mmcore.testing import counts, graphs, invariance, purity, reference, weights
from mmcore.testing.bench import Bench
from mmcore.testing.verdicts import MODEL, Failure, Skipped, Verdict, Witness

# Each returns what it has shown, or raises Failure or Skipped.
_CHECKS: dict[str, Callable[[Bench], str]] = {
    "claim": Bench.describe,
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
    "weights": weights.weights,
    "reference": reference.reference,
    "sharded": invariance.sharded,
}


def verdicts(bench: Bench, names: Iterable[str]) -> Iterator[Verdict]:
    first_to_fail: dict[str, str] = {}
    for name in names:
        try:
            with torch.inference_mode(), bench.witness(MODEL, f"the {name} check"):
                verdict = Verdict(name, "passed", _CHECKS[name](bench))
        except Skipped as why:
            verdict = Verdict(name, "skipped", str(why))
        except Failure as failure:
            first = first_to_fail.setdefault(str(failure), name)
            verdict = Verdict(name, "failed", str(failure))
            if first != name:
                verdict = Verdict(name, "skipped", f"it needs what failed under {first}")
        yield verdict


def main() -> None:
    channel, (args, names) = join_parent()
    if "MMCORE_LOG_LEVEL" not in os.environ:  # the verdicts say what the log would
        logger.setLevel(logging.CRITICAL)
    try:
        bench = Bench(args, Witness(channel.send))
    except StartupError as error:  # there is no such checkpoint, which is no plugin's fault
        return channel.send(error)
    for verdict in verdicts(bench, names):
        channel.send(verdict)
    return None


if __name__ == "__main__":
    main()
