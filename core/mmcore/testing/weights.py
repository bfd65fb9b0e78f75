"""Every stored tensor is computed with, or skipped where skipping it can be right."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from contextlib import suppress

from mmcore.checkpoint.weights import _DERIVED
from mmcore.errors import InvalidRequest
from mmcore.testing.engines import fresh_engine, head_drafting
from mmcore.testing.harness import Harness
from mmcore.testing.invariance import expected
from mmcore.testing.verdicts import MODEL, Failure, Skipped


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def skipped_tensors(harness: Harness) -> list[str]:
    trace = harness.built.trace
    left = set(trace.shapes or ()) - trace.read_names
    if catalogue := trace.weights._catalogue:
        left -= catalogue.spare
        for weight in catalogue.weights.values():
            if trace.read_names.intersection(weight.tensors):  # some only state its shape
                left.difference_update(weight.tensors)
    return sorted(name for name in left if not name.endswith(_DERIVED))


def weights(harness: Harness) -> str:
    trace = harness.built.trace
    if trace.shapes is None:
        raise Skipped("--load-format dummy has no stored weights")
    if not trace.read_names:
        what = (
            f"reads none of the {len(trace.shapes)} stored tensors through `weights`, so none can "
            f"be followed, sharded or quantised. Take them from `weights`"
        )
        raise Failure(MODEL, what, "the checkpoint's tensors")
    with harness.track(MODEL, "the checkpoint's tensors"):
        trace.weights.check_all_used()
    skipped = skipped_tensors(harness)
    for name in skipped:
        why = _why_needed(name, trace.read_names)
        if why and trace.source.read(name, trace.shapes[name], ()).bool().any():
            raise Failure(MODEL, f"skips {name}, though {why}", f"the tensor {name}")

    if harness.family.claim.image_marker and not harness.family.takes_images:
        raise Skipped("the image limit is 0, so the encoder's weights cannot be seen in use")
    probes = list(expected(harness))
    with trace.running():
        for probe in sorted(probes, key=lambda probe: not probe.pictures):
            if trace.unused:
                engine = fresh_engine(harness, encode_again=True)
                engine.run([engine.prompt(probe)], str(probe), tokens=2)
        if trace.unused and probes and (drafting := head_drafting(harness)).drafter:
            engine = fresh_engine(harness, drafting=drafting)
            for probe in probes:
                engine.run([engine.prompt(probe)], str(probe))
        for dummy in harness.dummies() if harness.family.takes_images else ():
            if trace.unused:  # some may serve only the largest layout
                with suppress(InvalidRequest):
                    encoded = [
                        harness.encode([piece], str(dummy))[0] for piece in harness.cut(dummy)
                    ]
                    harness.merge(harness.plan(dummy), encoded, str(dummy))
    if unused := sorted(trace.unused):
        what = f"reads {listed(unused)}, but no request computes with it. Use it, or skip it"
        raise Failure(MODEL, what, f"the tensor {unused[0]}")
    aside = f"; the plugin skips {listed(skipped)}" if skipped else ""
    if lost := trace.unfollowed - trace.used_names:
        aside += f"; {len(lost)} more are read in other threads, where they cannot be followed"
    if not trace.used_names:
        raise Skipped(f"no tensor was seen in use{aside}")
    return f"{len(trace.used_names)} tensors are read and computed with{aside}"


def _why_needed(name: str, read: Collection[str]) -> str | None:
    """A whole module or a stack's last layers may be spare; a part of one that is used is not."""
    if name.endswith(".bias") and (weight := f"{name.removesuffix('bias')}weight") in read:
        return f"it reads {weight}"
    for number in re.finditer(r"\.(\d+)\.", name):
        later = f"{name[: number.start()]}.{int(number[1]) + 1}.{name[number.end() :]}"
        if later in read:
            return f"it reads {later}"
    return None
