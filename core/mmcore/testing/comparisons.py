"""What the comparisons with transformers and with a golden file have in common."""

from __future__ import annotations

from collections.abc import Sequence

from mmcore.inputs.prompts import Prompt
from mmcore.testing.harness import Harness
from mmcore.testing.verdicts import TOKENIZING, Failure
from mmcore.testing.weights import listed, skipped_tensors

TOLERANCE = 2e-3


def compare_prompts(prompt: Prompt, theirs: Sequence[int], case: str) -> None:
    """A negative id in the reference stands for any placeholder."""
    ours = prompt.token_ids
    pairs = enumerate(zip(ours, theirs, strict=False))
    wrong = next((index for index, (own, other) in pairs if own != other >= 0), None)
    if wrong is None and len(ours) == len(theirs):
        return
    start = min(len(ours), len(theirs)) if wrong is None else wrong
    own, other = (list(ids[start : start + 4]) for ids in (ours, theirs))
    what = (
        f"the prompt has {len(ours)} tokens and the reference's {len(theirs)}; from token "
        f"{start}, it reads {own}, not {other}"
    )
    at_an_image = any(0 <= start - i.start <= len(i.plan.token_ids) for i in prompt.images)
    hook = "mmcore_plan_image" if at_an_image else TOKENIZING
    if prompt.images and not at_an_image:  # such as line breaks that belong around an image
        hook = f"mmcore_plan_image, {TOKENIZING}"
    if prompt.videos:  # which come last, once images are known to be right
        hook = f"mmcore_plan_video, {TOKENIZING}"
    raise Failure(hook, what, case)


def unread(harness: Harness) -> str:
    skipped = skipped_tensors(harness)
    return f". It may need what the plugin does not read: {listed(skipped)}" if skipped else ""
