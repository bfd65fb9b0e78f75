"""Compares answers with the reference that the plugin declares: transformers, or a golden file."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmcore.testing.engines import Reply, fresh_engine
from mmcore.testing.goldens import expand_runs, find_image, image_parts
from mmcore.testing.harness import SLOW, Harness
from mmcore.testing.invariance import expected
from mmcore.testing.verdicts import DECODER, ENCODER, Failure, Skipped
from mmcore.testing.weights import listed, skipped_tensors
from mmcore.tokenizing.base import ChatOptions

_TOLERANCE = 2e-3
_DECLARATION = "mmcore_claim (its reference)"


def reference(harness: Harness) -> str:
    declared, found = harness.family.claim.reference, harness.family.reference
    if declared is None:
        raise Skipped("the plugin declares no reference")
    if found is None:
        raise Skipped(f"the plugin's reference is {declared}, which this checkpoint lacks")
    if harness.args.load_format == "dummy":
        raise Skipped("--load-format dummy has no weights to compare")
    if harness.args.chat_template or harness.source.tokenizer != harness.source.checkpoint:
        raise Skipped("the reference does not follow --chat-template or --tokenizer")
    return _golden(harness, found) if isinstance(found, Path) else _transformers(harness, found)


def _transformers(harness: Harness, class_name: str) -> str:
    from mmcore.testing.transformers_model import TransformersModel

    replies, engine = expected(harness), fresh_engine(harness)
    # No processor has a low-detail mode.
    probes = [probe for probe in replies if not any(p.low_detail for p in probe.pictures)]
    prompts = {probe: engine.prompt(probe).token_ids for probe in probes}
    chat, hint = engine.has_chat_template, _hint(harness)
    del engine
    harness.release()
    with harness.track(_DECLARATION, f"loading transformers' {class_name}", SLOW):
        model = TransformersModel(class_name, harness.family, harness.args, chat=chat)
    for probe in probes:
        case, images = str(probe), bool(probe.pictures)
        with harness.track(_DECLARATION, f"{case}, in transformers", SLOW):
            inputs = model.inputs(probe, prompts[probe])
            _compare_prompts(prompts[probe], inputs["input_ids"][0].tolist(), case, images)
            theirs = model.follow(inputs, replies[probe])
        _compare_replies(replies[probe], theirs, case, images, hint)
    if not model.makes_prompts:
        return (
            f"{len(probes)} answers equal those of transformers' {class_name}; the prompts' ids "
            f"were not compared, because its processor needs torchvision or files that are missing"
        )
    return f"{len(probes)} prompts and answers equal those of transformers' {class_name}"


def _golden(harness: Harness, file: Path) -> str:
    if harness.args.mm_processor_kwargs:
        raise Skipped(f"{file.name} does not follow --mm-processor-kwargs")
    with harness.track(_DECLARATION, f"reading {file}"):
        cases = [_Case(file, *item) for item in enumerate(json.loads(file.read_bytes()))]
    left_out: Counter[str] = Counter()
    # Text comes before images, and short before long, so that the smallest fails first.
    for case in sorted(cases, key=lambda case: (case.images, len(case.prompt))):
        if why := _obstacle(harness, case):
            left_out[why] += 1
            continue
        engine = fresh_engine(harness)
        with harness.track("mmcore_load_tokenizer or mmcore_plan_image", case.name):
            prompt = engine.frontend.prompts.from_messages(case.messages, ChatOptions())
        _compare_prompts(prompt.token_ids, case.prompt, case.name, case.images)
        [reply] = engine.run([prompt], case.name, len(case.reply.token_ids))
        _compare_replies(reply, case.reply, case.name, case.images, _hint(harness))
    aside = "".join(f"; {count} skipped, because {why}" for why, count in left_out.items())
    if not (compared := len(cases) - left_out.total()):
        raise Skipped(f"no case of {file.name} was compared{aside}")
    return f"{compared} prompts and answers equal those in {file.name}{aside}"


def _obstacle(harness: Harness, case: _Case) -> str | None:
    if case.images and not harness.family.takes_images:
        return "the image limit is 0"
    if case.lacks_images:
        return "their images are neither beside it nor in an images folder above it"
    if len(case.prompt) + len(case.reply.token_ids) > harness.worker.info.capacity.context:
        return "the context is too short"
    return None


class _Case:
    def __init__(self, file: Path, index: int, stored: Mapping[str, Any]) -> None:
        self.name = f"the case {stored.get('name', index)!r} of {file.name}"
        self.messages = stored["messages"]
        self.prompt = expand_runs(stored["prompt_token_ids"])
        steps = zip(stored["output_token_ids"], stored["output_logprobs"], strict=True)
        self.reply = Reply(stored["output_token_ids"], [dict([step]) for step in steps])
        self.images = self.lacks_images = False
        for part in image_parts(self.messages):
            self.images, url = True, part["image_url"]["url"]
            if not url.startswith("data:"):
                found = find_image(file, url)
                self.lacks_images |= found is None
                part.update(
                    type="image", image={**part["image_url"], "url": found and found.read_bytes()}
                )


def _compare_prompts(ours: Sequence[int], theirs: Sequence[int], case: str, images: bool) -> None:
    """A negative id in the reference stands for any placeholder."""
    pairs = enumerate(zip(ours, theirs, strict=False))
    wrong = next((index for index, (own, other) in pairs if own != other >= 0), None)
    if wrong is not None or len(ours) != len(theirs):
        start = min(len(ours), len(theirs)) if wrong is None else wrong
        own, other = (list(ids[start : start + 4]) for ids in (ours, theirs))
        what = (
            f"the prompt has {len(ours)} tokens and the reference's {len(theirs)}; from token "
            f"{start}, it reads {own}, not {other}"
        )
        raise Failure("mmcore_plan_image" if images else "mmcore_load_tokenizer", what, case)


def _compare_replies(ours: Reply, theirs: Reply, case: str, images: bool, hint: str) -> None:
    if gap := ours.difference(theirs, _TOLERANCE):
        hook = f"mmcore_cut_image, {ENCODER} or mmcore_merge" if images else DECODER
        raise Failure(hook, f"{gap}, compared with the reference{hint}", case)


def _hint(harness: Harness) -> str:
    skipped = skipped_tensors(harness)
    return f". It may need what the plugin does not read: {listed(skipped)}" if skipped else ""
